// What a block does before its first pass: each warp turns one pass into the block's task.
#pragma once

#include "ops/cuda/products/formats.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

template <class T>
__device__ __forceinline__ void copy_by_warp(T& to, const T& from) {
    using Unit = std::conditional_t<alignof(T) % 16 == 0, uint4, uint2>;
    static_assert(sizeof(T) % sizeof(Unit) == 0);
#pragma unroll
    for (int i = 0; i < int(sizeof(T)); i += kWarp * sizeof(Unit)) {
        const int offset = i + lane_index() * sizeof(Unit);
        if (offset < int(sizeof(T)))
            at<Unit>(&at<uint8_t>(&to) + offset) = at<Unit>(&at<uint8_t>(&from) + offset);
    }
    __syncwarp();
}

__device__ __forceinline__ void resolve(const Pass& pass, Task& task) {
    copy_by_warp<Work>(task, pass);
    if (pass.kind == Work::kDeltaNet) return void(task.n_units = 0);
    const int block = int(blockIdx.x);
    int index = 0;
    for (int i = 1; i < Projection::kMaxMatrices; ++i)
        index += i < pass.n_shares && block >= pass.shares[i].first_block;
    const bool is_up = pass.kind == Work::kExpertsUp,
               is_routed = is_up && index == Mixture::kRouted;
    copy_by_warp(task.strips[0], pass.strips[index]);
    copy_by_warp(task.strips[1], pass.strips[index + (is_up ? 2 : pass.n_slots > 1)]);
    if (lane_index() != 0) return;

    const Share share = pass.shares[index];
    const int rank = block - share.first_block,
              slot = is_routed ? min(quotient(rank, share.slot_blocks), pass.n_used - 1) : 0;
    const int first_row = share.first_row + (rank - slot * share.slot_blocks) * share.block_rows;
    const int n_rows = max(min(share.end_row - first_row, share.block_rows), 0);
    const int tile_rows = task.strips[0].tile_rows;
    task.n_rows = n_rows, task.n_units = quotient(n_rows + tile_rows - 1, tile_rows) << is_up;
    task.slot = is_routed ? slot : -1;
    for (Strip& strip : task.strips) strip.data += int64_t(first_row) * strip.row_bytes;
    const int offset = share.offset + slot * pass.n_out + first_row;
    task.published += offset;
    if (task.y) task.y += offset;
    if (task.residual.data) task.residual.data += first_row;
}

__device__ __forceinline__ void set_up(const Program& program, int warp) {
    static_assert(kMaxPasses <= kWarps && kMaxDeltaNets <= kWarps);
    // Through a pointer, lanes load side by side what the constant cache would miss line by line.
    const Program& source = *opaque_pointer(&program);
    Pass& pass = (&at<Pass>(shared().weights))[warp];
    if (warp < program.n_passes) copy_by_warp(pass, source.passes[warp]);
    if (const int net = kWarps - 1 - warp; net < kMaxDeltaNets) {
        DeltaArgs& args = shared().delta_nets[net];
        copy_by_warp(args, source.delta_nets[net]);
        if (lane_index() == 0 && args.spans) {
            const DeltaArgs own = args.of_sequence(0);
            args.state = own.state, args.net.conv_state = own.net.conv_state;
        }
    }
    if (warp < program.n_passes) resolve(pass, shared().tasks[warp]);
    // A warp initialises one barrier at a time, so all take a few.
    if (lane_index() == 0) {
        for (int i = warp; i < kMaxPieces; i += kWarps) shared().fetched[i].init(1);
        if (warp < kMaxPasses)
            shared().asked[warp].init(kWarp), shared().finished[warp].init(kFinishers * kWarp);
        publish_to_copy_engine();
    }
    if (program.books) copy_codebooks(program.books, &at<uint8_t>(&shared().books));
    __syncthreads();
}

}  // namespace qn::cuda::program
