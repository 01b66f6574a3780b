// How a block of the matrix form starts and ends, for each of the three products.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/products/matrix/gemm.h"

namespace qn::cuda::gemm {

inline constexpr int kWarpRows = 16, kWarps = kBlockRows / kWarpRows, kThreads = kWarps * kWarp;

// A thread's part in its block's product.
struct Task {
    int matrix, expert;
    int row;       // this lane decodes it and the next
    int n_tokens;  // zero if the block has nothing to do
    int first_chunk, end_chunk;
    const uint16_t* inputs;
    // Of token threadIdx.x: where its row starts in `inputs`, in halves, and a word for the end.
    int64_t input;
    int note;
};

// sums[i][2 r + j] belongs to row + r and to token 8 i + 2 (lane % 4) + j.
template <int kTokens>
using Sums = float[kTokens / 8][4];

// Blocks are numbered by rows, tile of tokens and part. The note is the token's scale.
namespace dense {

// Of a block's results.
struct Place {
    int matrix, first_row, first_token, part;

    __device__ int upper_row() const {
        return first_row + warp_index() * kWarpRows + lane_index() / 4 * 2;
    }
};

__device__ __forceinline__ Place own_place(const Job& job) {
    const MatrixBlocks& blocks = job.partition.row_blocks;
    const int matrix = blocks.matrix_of(int(blockIdx.x));
    return {matrix, (int(blockIdx.x) - blocks.first(matrix)) * kBlockRows,
            int(blockIdx.y) * job.tile_tokens, int(blockIdx.z)};
}

__device__ __forceinline__ Task start(const Job& job) {
    const Partition& s = job.partition;
    const Place place = own_place(job);
    const int matrix = place.matrix, row = place.upper_row();
    const int n_chunks = job.matrices[0].n_chunks(), first_chunk = int(blockIdx.z) * s.part_chunks;
    const int first_token = place.first_token;
    return {matrix,
            0,
            row,
            min(job.tile_tokens, job.projection.input.n_tokens - first_token),
            first_chunk,
            min(first_chunk + s.part_chunks, n_chunks),
            s.inputs,
            int64_t(first_token + int(threadIdx.x)) * n_chunks * kChunk,
            0};
}

template <int kTokens>
__device__ __forceinline__ void finish(const Projection& p, const Partition& s, const Place& place,
                                       int n_tokens, const int* notes, const Sums<kTokens>& sums) {
    const int matrix = place.matrix, row = place.upper_row();
    const int n_rows = p.matrices[matrix].n_out - row, mine = lane_index() % 4 * 2;
    const int first = place.first_token + mine;
    const bool whole = s.n_parts == 1, adds = whole && p.residual.data;
    const TokenRows y =
        whole ? p.y
              : TokenRows{s.parts + int64_t(place.part) * p.input.n_tokens * s.part_stride,
                          s.part_stride};
    if (n_rows <= 0) return;
    float* const out = y[first] + p.offsets[matrix] + row;
    const float* const residual = p.residual[first] + row;
    const int out_stride = int(y.stride), residual_stride = int(p.residual.stride);
    const bool in_pairs =
        n_rows > 1 &&
        (uintptr_t(out) / 4 | uintptr_t(residual) / 4 | out_stride | residual_stride) % 2 == 0;

    if (!in_pairs) {
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
            const int token = i / 4 * 8 + i % 2, r = i / 2 % 2;
            if (mine + token >= n_tokens || r >= n_rows) continue;
            out[token * out_stride + r] = __int_as_float(notes[mine + token]) * sums[i / 4][i % 4] +
                                          (adds ? residual[token * residual_stride + r] : 0);
        }
        return;
    }
    // The loads of a batch come before its stores, which might alias them for all we can tell.
    constexpr int kBatch = 8;
#pragma unroll
    for (int batch = 0; batch < kTokens / 4; batch += kBatch) {
        float2 before[kBatch] = {};
#pragma unroll
        for (int i = batch; i < batch + kBatch; ++i) {
            const int token = i / 2 * 8 + i % 2;
            if (adds && mine + token < n_tokens) {
                before[i - batch] = at<float2>(residual + token * residual_stride);
            }
        }
#pragma unroll
        for (int i = batch; i < batch + kBatch; ++i) {
            const int token = i / 2 * 8 + i % 2;
            const float scale = __int_as_float(notes[mine + token]);
            if (mine + token >= n_tokens) continue;
            at<float2>(out + token * out_stride) =
                make_float2(before[i - batch].x + scale * sums[i / 2][i % 2],
                            before[i - batch].y + scale * sums[i / 2][2 + i % 2]);
        }
    }
}

}  // namespace dense

// Fills in the tile blockIdx.y, with the pair as the note. The shared expert's come first, as they
// are always full. Returns the expert's kind.
__device__ __forceinline__ int find_tile(const Job& job, Task& task) {
    const Mixture& m = job.mixture;
    const Dispatch& d = job.dispatch;
    const int index = int(blockIdx.y) - d.n_shared_tiles, mine = int(threadIdx.x);
    const int n_tokens = m.input.n_tokens;
    if (index < 0) {
        const int first = int(blockIdx.y) * d.tile_tokens;
        task.n_tokens = min(d.tile_tokens, n_tokens - first);
        task.note = (first + mine) * m.n_slots() + m.n_used;
        return Mixture::kShared;
    }
    const int2 tile = at<int2>(d.tiles + index);
    if (index < d.counts[m.n_experts]) {
        task.expert = tile.x;
        task.n_tokens = min(d.tile_tokens, d.counts[tile.x] - tile.y);
        task.note = d.members[tile.x * n_tokens + min(tile.y + mine, n_tokens - 1)];
    }
    return Mixture::kRouted;
}

// From sums over scaled inputs.
__device__ __forceinline__ float swiglu(float gate, float up, float input_scale) {
    return silu(input_scale * gate) * (input_scale * up);
}

// What stands for a pair's SwiGLU among the halves.
__device__ __forceinline__ float fit_hidden(const Dispatch& d, int pair, int position,
                                            float value) {
    if (!(fabsf(value) > Dispatch::kLimit)) return value;
    d.set_aside[int64_t(pair) * d.hidden_stride + position] = value;
    atomicMax(d.peaks + pair, __float_as_uint(fabsf(value)));
    return Dispatch::kSetAside;
}

// The first half of the warps take rows of gate, and the second the same rows of up. They are the
// rows that lie side by side in the next product's order of inputs.
namespace up {

inline constexpr int kHalf = kThreads / 2;

__device__ __forceinline__ int own_position() {
    return int(blockIdx.x) * (kBlockRows / 2) + warp_index() % (kWarps / 2) * kWarpRows +
           lane_index() / 4 * 2;
}

__device__ __forceinline__ Task start(const Job& job) {
    Task task{};
    const int kind = find_tile(job, task), row = input_at(own_position());
    task.matrix = 2 * kind + warp_index() / (kWarps / 2);
    task.row = row;
    task.end_chunk = job.matrices[0].n_chunks();
    task.inputs = job.dispatch.inputs;
    task.input = int64_t(task.note / job.mixture.n_slots()) * task.end_chunk * kChunk;
    if (own_position() / kChunk >= job.mixture.down[kind].n_chunks()) task.n_tokens = 0;
    return task;
}

// `exchange` overlays the inputs.
template <int kTokens>
__device__ __forceinline__ void finish(const Job& job, int matrix, int n_tokens, const int* notes,
                                       const Sums<kTokens>& sums, float2* exchange) {
    // Each half finishes every second token, so it hands over its factors of the others.
    const bool is_up = threadIdx.x >= kHalf;
    const float scale = *job.dispatch.input_scale;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
        exchange[i * kThreads + threadIdx.x] =
            is_up ? make_float2(sums[i][0], sums[i][2]) : make_float2(sums[i][1], sums[i][3]);
    }
    __syncthreads();
    const Dispatch& d = job.dispatch;
    const bool padding = input_at(own_position()) >= job.matrices[matrix].n_out;
    uint16_t* const out = d.hidden + own_position();
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
        const int token = 8 * i + lane_index() % 4 * 2 + is_up;
        if (token >= n_tokens) break;
        const float2 other = exchange[i * kThreads + (threadIdx.x ^ kHalf)];
        const float2 gate = is_up ? other : make_float2(sums[i][0], sums[i][2]);
        const float2 up = is_up ? make_float2(sums[i][1], sums[i][3]) : other;
        float first = swiglu(gate.x, up.x, scale), second = swiglu(gate.y, up.y, scale);
        if (fmaxf(fabsf(first), fabsf(second)) > Dispatch::kLimit) {
            first = fit_hidden(d, notes[token], own_position(), first);
            second = fit_hidden(d, notes[token], own_position() + 1, second);
        }
        const uint32_t both = pack_f16(first, second);
        at<uint32_t>(out + int64_t(notes[token]) * d.hidden_stride) = padding ? 0 : both;
    }
}

}  // namespace up

// The rows are short, so a block makes several passes to keep its pipeline full.
namespace down {

__device__ __forceinline__ int upper_row(const Job& job, int pass) {
    return (int(blockIdx.x) * job.n_passes + pass) * kBlockRows + warp_index() * kWarpRows +
           lane_index() / 4 * 2;
}

__device__ __forceinline__ Task start(const Job& job) {
    Task task{};
    task.matrix = find_tile(job, task);
    task.row = upper_row(job, 0);
    task.end_chunk = job.matrices[task.matrix].n_chunks();
    task.inputs = job.dispatch.hidden;
    task.input = int64_t(task.note) * job.dispatch.hidden_stride;
    return task;
}

template <int kTokens>
__device__ __forceinline__ void finish(const Job& job, int pass, int n_tokens, const int* notes,
                                       const Sums<kTokens>& sums) {
    const Dispatch& d = job.dispatch;
    if (upper_row(job, pass) >= d.output_stride) return;
    uint16_t* const out = d.outputs + upper_row(job, pass);
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
        const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        if (token >= n_tokens) break;
        at<uint32_t>(out + int64_t(notes[token]) * d.output_stride) =
            pack_f16(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
    }
}

}  // namespace down
}  // namespace qn::cuda::gemm
