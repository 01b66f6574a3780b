// The warp that works out a stage ahead what each multiplier will do, with a lane for each. If all
// did that for themselves, they would hold up the results of the stage before.
#pragma once

#include "ops/cuda/products/gemv_tile.cuh"
#include "ops/cuda/program/delta_net.cuh"

namespace qn::cuda::program {

// A multiplier takes one column of every n_groups-th unit. The first group converts the input for
// all.
__device__ __forceinline__ Seat seat_of(const Task& task, int warp, int first_piece, int half) {
    const int group = quotient(warp, task.n_columns()), column = warp - group * task.n_columns();
    const int slot = quotient(column, task.n_chunks), chunk = column - slot * task.n_chunks;
    const int which = slot == task.n_slots - 1, first = chunk * kChunk;
    const Strip& strip = task.strips[which];
    Seat seat;
    seat.converts = group == 0;
    seat.multiplies = group < min(task.n_groups, task.n_units);
    seat.is_quantized = strip.is_quantized();
    seat.strip = uint8_t(which), seat.type = uint8_t(strip.type), seat.column = uint8_t(column);
    seat.is_mail = task.x.is_mail;
    seat.size = int16_t(task.n_in - first);
    seat.input = column * kChunk * (strip.is_quantized() ? 2 : 4);
    seat.x = task.x.data + (task.x.is_mail ? half : 0) + slot * task.n_in + first;
    seat.follows_delta_net = task.squares, seat.keeps_normed = task.normed && blockIdx.x == 0;
    seat.norm = task.squares ? task.squares + half + first
                : task.norm  ? task.norm + first
                             : nullptr;
    seat.walk = {task.place(task.depth(group, slot), strip) + chunk * strip.chunk_bytes,
                 first_piece + group * task.n_slots + slot,
                 group * strip.tile_rows * task.pitch + column, first_piece + task.n_pieces()};
    seat.step = {(task.from_top ? -1 : 1) * task.n_groups * task.unit_bytes(),
                 task.n_groups * task.n_slots, task.n_groups * strip.tile_rows * task.pitch, 0};
    return seat;
}

template <class Rows>
__device__ __forceinline__ LaneRows lane_rows(const Strip& strip, int pitch) {
    const gemv::Staging& s = strip.staging;
    const auto staged = [&](int row) {
        const int copy = (row << s.log_copies) / Rows::kRows;
        return copy * s.pitch + (row & (s.copy_rows - 1)) * strip.row_bytes;
    };
    const int own_row = Rows::own_row(s);
    return {staged(Rows::row(s, 0)), staged(Rows::row(s, 1)), own_row * pitch, own_row >= 0};
}

__device__ __forceinline__ void lay_seats(int stage, int first_piece, int half) {
    Task& task = shared().tasks[stage];
    Seating& seating = program::seating(stage);
    const int lane = lane_index();
    if (task.kind == Work::kDeltaNet) {
        const DeltaArgs& args = shared().delta_nets[task.delta_net];
        if (lane < kFinishers)
            task.key_heads[lane] = args.heads.key_head(part_of(lane) / kHeadParts);
        return prefetch_delta_net(args);
    }
    if (task.norm) prefetch_share(task.norm, task.n_in);
    const Seat seat = seat_of(task, min(lane, kMultipliers - 1), first_piece, half);
    if (lane < kMultipliers) seating.seats[lane] = seat;
#pragma unroll 1
    for (int i = task.n_slots == 1; i < 2; ++i) {
        const Strip& strip = task.strips[i];
        seating.rows[i][lane] = strip.is_quantized()
                                    ? lane_rows<gemv::QuantizedRows>(strip, task.pitch)
                                    : lane_rows<gemv::FloatRows>(strip, task.pitch);
    }
}

// Programs take turns with the mailroom's halves, and each empties the other for the next.
__device__ __forceinline__ void empty_half(float* mail) {
#pragma unroll 1
    for (int i = 4 * (blockIdx.x * kWarp + lane_index()); i < Mailroom::kFloats;
         i += 4 * kWarp * gridDim.x)
        at<uint4>(mail + i) = {kNoMail, kNoMail, kNoMail, kNoMail};
}

__device__ __forceinline__ void usher(const Program& program) {
    int* const own_half = program.halves + blockIdx.x;
    int half = 0, n_pieces = 0;  // the first stage has no mail to read
#pragma unroll 1
    for (int stage = -1; stage < program.n_stages; ++stage) {
        if (stage == 0) {
            wait_for_inputs();
            half = __ldcg(own_half);
            empty_half(program.mail + Mailroom::kFloats - half);
        }
        if (stage >= 0 && blockIdx.x == 0 && lane_index() == 0 && shared().tasks[stage].stamp)
            *shared().tasks[stage].stamp = clock_ns();
        if (stage + 1 < program.n_stages) {
            lay_seats(stage + 1, n_pieces, half);
            n_pieces += shared().tasks[stage + 1].n_pieces();
        }
        meet(kTermsReady);
    }
    if (lane_index() == 0) *own_half = Mailroom::kFloats - half;
}

}  // namespace qn::cuda::program
