// The warp that works out a turn ahead what each multiplier will do, with a lane for each. If all
// did that for themselves, they would hold up the results of the turn before.
#pragma once

#include "ops/cuda/products/vector/tile.cuh"
#include "ops/cuda/program/delta_net.cuh"

namespace qn::cuda::program {

// The first group converts the input for all. In a batch the groups take turns with the tokens.
__device__ __forceinline__ Job job_of(const Program& program, const Task& task, const Turn& turn,
                                      int warp, int first_piece, int half) {
    const Sweep sweep = task.sweep;
    const int group = quotient(warp, sweep.slice_columns),
              member = warp - group * sweep.slice_columns;
    const int token = sweep.is_batch() ? group : 0;
    const int segment = quotient(member, sweep.segment_columns),
              within = member - segment * sweep.segment_columns;
    const int column = turn.first_column + member, slot = quotient(column, task.n_chunks),
              chunk = column - slot * task.n_chunks, first = chunk * kChunk;
    const int which = task.strip_of(turn.side, slot);
    const Strip& strip = task.strips[which];
    const bool has_column = member < turn.n_columns;
    Job job;
    job.converts =
        has_column && group < min(int(sweep.n_groups), int(sweep.n_tokens)) && turn.has_new_input;
    job.multiplies = has_column && group < min(int(sweep.n_groups), turn.n_units);
    job.is_quantized = strip.is_quantized(), job.is_published = task.x.is_published;
    job.follows_delta_net = task.squares;
    job.opens_pass = turn.first_row + turn.slice + turn.side == 0, job.accumulates = turn.slice > 0;
    job.strip = uint8_t(which), job.type = uint8_t(strip.type), job.steps.member = uint8_t(member);
    job.skew = uint8_t((chunk - within) * strip.chunk_bytes);
    job.size = int16_t(min(task.n_in - first, kChunk));
    job.input = int16_t((program.ring_end + member * kChunk * (strip.is_quantized() ? 2 : 4)) / 16);
    job.x = task.x.data + (task.x.is_published ? half : 0) + token * task.x.stride +
            slot * task.n_in + first;
    job.norm = task.squares ? task.squares + half + first : task.norm ? task.norm + first : nullptr;
    job.piece = first_piece + group * turn.n_segments + segment;
    job.steps.piece = sweep.n_groups * turn.n_segments;
    job.steps.end_piece = first_piece + turn.n_pieces();
    job.offset = within * strip.chunk_bytes;
    job.term = program.terms + turn.unit(group) * strip.tile_rows * sweep.pitch + member;
    job.steps.term = sweep.n_groups * turn.unit_step * strip.tile_rows * sweep.pitch;
    const auto row = [&](int which) { return gemv::QuantizedRows::row(strip.tiling, which); };
    job.steps.to_lower = int16_t((row(1) - row(0)) * sweep.pitch);
    job.token = token, job.column = column;
    return job;
}

template <class Rows>
__device__ __forceinline__ LaneRows lane_rows(const Strip& strip, int pitch) {
    const gemv::Tiling& t = strip.tiling;
    const auto place = [&](int row) {
        const int copy = (row << t.log_copies) / Rows::kRows;
        return copy * t.pitch + (row & (t.copy_rows - 1)) * strip.row_bytes;
    };
    const auto skew = [&](int row) { return uint8_t(strip.is_segmented * row * strip.row_bytes); };
    const int upper = Rows::row(t, 0), lower = Rows::row(t, 1), own = Rows::own_row(t);
    return {place(upper), place(lower), own * pitch, skew(upper), skew(lower), own >= 0};
}

// Returns the number of its pieces.
__device__ __forceinline__ int plan_product(const Program& program, const Task& task, int index,
                                            Plan& plan, int first_piece, int half) {
    const int lane = lane_index();
    if (task.norm && index == 0) prefetch_share(task.norm, task.n_in);
    const Turn turn(task, index);
    const Job job = job_of(program, task, turn, min(lane, kMaxMultipliers - 1), first_piece, half);
    if (lane < kMaxMultipliers) plan.jobs[lane] = job;
#pragma unroll 1
    for (int i = task.strip_of(turn.side, 0); i <= task.strip_of(turn.side, task.n_slots - 1);
         ++i) {
        const Strip& strip = task.strips[i];
        plan.rows[i][lane] = strip.is_quantized()
                                 ? lane_rows<gemv::QuantizedRows>(strip, task.sweep.pitch)
                                 : lane_rows<gemv::FloatRows>(strip, task.sweep.pitch);
    }
    return turn.n_pieces();
}

__device__ __forceinline__ void plan_delta_net(const Program& program, const Task& task, int round,
                                               Plan& plan) {
    const DeltaArgs& args = shared().delta_nets[task.delta_net];
    const int team = lane_index() % kFinishers;
    PartJob job = part_job(args, round * kFinishers + team);
    job.inputs = program.ring_end + team * program.resources.input_bytes / kFinishers;
    job.outputs = program.terms + team * kShortSpan * kPartRows;
    if (lane_index() < kFinishers) plan.parts[team] = job;
    if (round == 0) prefetch_delta_net(args);
}

__device__ __forceinline__ void plan(const Program& program, Meetings meetings) {
    const Exchange::Turnover& turnover = program.turnovers[blockIdx.x];
    int half = 0, n_pieces = 0;  // the first turn reads nothing published
#pragma unroll 1
    for (int pass = 0, turn = 0, n_planned = 0;; ++n_planned) {
        const Task& task = shared().tasks[pass];
        if (pass < program.n_passes) {
            Plan& plan = shared().plans[n_planned & 1];
            if (task.kind == Work::kDeltaNet) {
                plan_delta_net(program, task, turn, plan);
            } else {
                n_pieces += plan_product(program, task, turn, plan, n_pieces, half);
            }
        }
        meetings.terms_ready();  // ends the turn before
        if (n_planned == 0) {
            wait_for_inputs();
            half = __ldcg(&turnover.half);
            unpublish(program.exchange + Exchange::kFloats - half, __ldcg(&turnover.n_tokens),
                      __ldcg(&turnover.n_stale));
        }
        if (pass == program.n_passes) break;
        if (turn == 0 && blockIdx.x == 0 && lane_index() == 0 && task.stamp)
            *task.stamp = clock_ns();
        if (++turn == task.n_turns) turn = 0, ++pass;
    }
    if (const int heir = blockIdx.x + lane_index() * gridDim.x; heir < program.n_turnovers)
        program.turnovers[heir] = {Exchange::kFloats - half, program.n_tokens, program.n_published};
}

}  // namespace qn::cuda::program
