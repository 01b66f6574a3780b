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

__device__ __forceinline__ void skip_tokens(Task& task, int count) {
    const int published = count * kTokenStride;
    task.x.data += count * task.x.stride;
    if (task.residual.data) task.residual.data += count * task.residual.stride;
    if (task.squares) task.squares += published;
    if (task.normed) task.normed += count * task.n_in;
    if (task.logits) task.logits += published, task.shared_logit += published;
    if (task.published) task.published += published;
    if (task.y) task.y += count * task.y_stride;
}

__device__ __forceinline__ void resolve(const Pass& pass, int n_tokens, Task& task) {
    copy_by_warp<Work>(task, pass);
    const int block = int(blockIdx.x);
    if (pass.kind == Work::kDeltaNet) {
        if (lane_index() != 0) return;
        const int n_parts = pass.n_slots * pass.n_out / kPartRows,
                  n_teams = kFinishers * int(gridDim.x);
        task.sweep.n_slices = task.sweep.n_sides = 1;
        task.n_turns = quotient(max(n_parts - block, 1) + n_teams - 1, n_teams);
        return;
    }
    int index = 0;
    for (int i = 1; i < Projection::kMaxMatrices; ++i)
        index += i < pass.n_shares && block >= pass.shares[i].first_block;
    const bool is_gated = pass.kind == Work::kGated,
               is_routed = is_gated && pass.logits && index == Mixture::kRouted;
    copy_by_warp(task.strips[0], pass.strips[index]);
    copy_by_warp(task.strips[1], pass.strips[index + (is_gated ? 2 : pass.n_slots > 1)]);
    if (lane_index() != 0) return;

    const Share share = pass.shares[index];
    const int rank = quotient(block - share.first_block, share.n_crews),  // within its crew
        slot = is_routed ? min(quotient(rank, share.slot_blocks), pass.n_used - 1) : 0;
    const int first_row = (rank - slot * share.slot_blocks) * share.block_rows;
    const int n_rows = max(min(share.n_rows - first_row, share.block_rows), 0);
    const int round_rows = share.sweep.round_rows;
    task.sweep = share.sweep, task.n_rows = n_rows, task.slot = is_routed ? slot : -1;
    task.n_turns =
        quotient(max(n_rows, 1) + round_rows - 1, round_rows) * share.sweep.round_turns();
    for (Strip& strip : task.strips) strip.data += int64_t(first_row) * strip.row_bytes;
    const int offset = share.offset + slot * pass.n_out + first_row;
    if (task.published) task.published += offset;
    if (task.y) task.y += offset;
    if (task.residual.data) task.residual.data += first_row;
    if (rank > 0) task.normed = nullptr;
    if (n_tokens == 1) return;
    const int first_token =
        (block - share.first_block - rank * share.n_crews) * share.sweep.n_tokens;
    task.sweep.n_tokens = int16_t(min(n_tokens - first_token, int(share.sweep.n_tokens)));
    skip_tokens(task, first_token);
}

__device__ __forceinline__ void set_up(const Program& program, int warp) {
    static_assert(kMaxPasses <= kWarps && kMaxDeltaNets <= kWarps);
    // Through a pointer, lanes load side by side what the constant cache would miss line by line.
    const Program& source = *opaque_pointer(&program);
    Pass& pass = (&at<Pass>(shared(program.ring_begin)))[warp];
    if (warp < program.n_passes) copy_by_warp(pass, source.passes[warp]);
    if (const int net = kWarps - 1 - warp; net < program.n_delta_nets)
        copy_by_warp(shared().delta_nets[net], source.delta_nets[net]);
    if (warp < program.n_passes) resolve(pass, program.n_tokens, shared().tasks[warp]);
    // A warp initialises one barrier at a time, so all take a few.
    if (lane_index() == 0) {
        const bool has_bulk_copy = program.resources.has_bulk_copy;
        for (int i = warp; i < Ring::kStages; i += kWarps) {
            shared().ring.filled[i].init(has_bulk_copy ? 1 : kWarp + 1);
            shared().ring.drained[i].init(Ring::kReaders);
        }
        if (warp < kMaxPasses) shared().finished[warp].init(kFinishers * kWarp);
        if (warp < kMaxChoices) shared().chosen[warp].init(kWarp);
        if (warp == 0) shared().has_bulk_copy = has_bulk_copy, Meetings(program.resources).init();
        if constexpr (kHasCopyEngine) publish_to_copy_engine();
    }
    copy_codebooks(program.books, &at<uint8_t>(&shared().books));
    __syncthreads();
}

}  // namespace qn::cuda::program
