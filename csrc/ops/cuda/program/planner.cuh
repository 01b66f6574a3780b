// The warp that works out a pass ahead what each multiplier will do, with a lane for each. If all
// did that for themselves, they would hold up the results of the pass before.
#pragma once

#include "ops/cuda/products/vector/tile.cuh"
#include "ops/cuda/program/delta_net.cuh"

namespace qn::cuda::program {

// A multiplier takes one column of every n_groups-th unit. The first group converts the input for
// all.
__device__ __forceinline__ Job job_of(const Task& task, int warp, int first_piece, int half) {
    const int group = quotient(warp, task.n_columns()), column = warp - group * task.n_columns();
    const int slot = quotient(column, task.n_chunks), chunk = column - slot * task.n_chunks;
    const int which = slot == task.n_slots - 1, first = chunk * kChunk;
    const Strip& strip = task.strips[which];
    Job job;
    job.converts = group == 0;
    job.multiplies = group < min(task.n_groups, task.n_units);
    job.is_quantized = strip.is_quantized();
    job.strip = uint8_t(which), job.type = uint8_t(strip.type), job.column = uint8_t(column);
    job.is_published = task.x.is_published;
    job.size = int16_t(task.n_in - first);
    job.input = column * kChunk * (strip.is_quantized() ? 2 : 4);
    job.x = task.x.data + (task.x.is_published ? half : 0) + slot * task.n_in + first;
    job.follows_delta_net = task.squares, job.keeps_normed = task.normed && blockIdx.x == 0;
    job.norm = task.squares ? task.squares + half + first : task.norm ? task.norm + first : nullptr;
    job.walk = {task.place(task.depth(group, slot), strip) + chunk * strip.chunk_bytes,
                first_piece + group * task.n_slots + slot,
                group * strip.tile_rows * task.pitch + column, first_piece + task.n_pieces()};
    job.step = {(task.from_top ? -1 : 1) * task.n_groups * task.unit_bytes(),
                task.n_groups * task.n_slots, task.n_groups * strip.tile_rows * task.pitch, 0};
    return job;
}

template <class Rows>
__device__ __forceinline__ LaneRows lane_rows(const Strip& strip, int pitch) {
    const gemv::Tiling& s = strip.tiling;
    const auto placed = [&](int row) {
        const int copy = (row << s.log_copies) / Rows::kRows;
        return copy * s.pitch + (row & (s.copy_rows - 1)) * strip.row_bytes;
    };
    const int own_row = Rows::own_row(s);
    return {placed(Rows::row(s, 0)), placed(Rows::row(s, 1)), own_row * pitch, own_row >= 0};
}

__device__ __forceinline__ void plan_pass(int pass, int first_piece, int half) {
    Task& task = shared().tasks[pass];
    Plan& plan = program::plan_of(pass);
    const int lane = lane_index();
    if (task.kind == Work::kDeltaNet) {
        const DeltaArgs& args = shared().delta_nets[task.delta_net];
        if (lane < kFinishers)
            task.key_heads[lane] = args.heads.key_head(part_of(lane) / kHeadParts);
        return prefetch_delta_net(args);
    }
    if (task.norm) prefetch_share(task.norm, task.n_in);
    const Job job = job_of(task, min(lane, kMultipliers - 1), first_piece, half);
    if (lane < kMultipliers) plan.jobs[lane] = job;
#pragma unroll 1
    for (int i = task.n_slots == 1; i < 2; ++i) {
        const Strip& strip = task.strips[i];
        plan.rows[i][lane] = strip.is_quantized()
                                 ? lane_rows<gemv::QuantizedRows>(strip, task.pitch)
                                 : lane_rows<gemv::FloatRows>(strip, task.pitch);
    }
}

// Programs take turns with the exchange's halves, and each empties the other for the next.
__device__ __forceinline__ void empty_half(float* published) {
#pragma unroll 1
    for (int i = 4 * (blockIdx.x * kWarp + lane_index()); i < Exchange::kFloats;
         i += 4 * kWarp * gridDim.x)
        at<uint4>(published + i) = {kUnpublished, kUnpublished, kUnpublished, kUnpublished};
}

__device__ __forceinline__ void planner(const Program& program) {
    int* const own_half = program.halves + blockIdx.x;
    int half = 0, n_pieces = 0;  // the first pass reads nothing published
#pragma unroll 1
    for (int pass = -1; pass < program.n_passes; ++pass) {
        if (pass == 0) {
            wait_for_inputs();
            half = __ldcg(own_half);
            empty_half(program.published + Exchange::kFloats - half);
        }
        if (pass >= 0 && blockIdx.x == 0 && lane_index() == 0 && shared().tasks[pass].stamp)
            *shared().tasks[pass].stamp = clock_ns();
        if (pass + 1 < program.n_passes) {
            plan_pass(pass + 1, n_pieces, half);
            n_pieces += shared().tasks[pass + 1].n_pieces();
        }
        meet(kTermsReady);
    }
    if (lane_index() == 0) *own_half = Exchange::kFloats - half;
}

}  // namespace qn::cuda::program
