// Sends tokens to their experts, and gathers the results.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/matrix/gemm.h"

namespace qn::cuda::gemm {
namespace {

constexpr int kDispatchWarps = 4, kShrinkThreads = 256, kCombineThreads = 128;

// A warp takes a token. Pairs join their expert in any order, and whichever starts a tile lists it:
// there is nothing to sort, and no pair's result depends on its place.
__global__ void __launch_bounds__(kDispatchWarps* kWarp)
    dispatch_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Dispatch d) {
    const int token = int(blockIdx.x) * kDispatchWarps + warp_index(), slot = lane_index();
    start_next_grid();
    wait_for_inputs();
    if (token >= m.input.n_tokens) return;
    __shared__ Shortlist shortlists[kDispatchWarps];
    const Choice choice = fill_slots(m, Scores::load(m, token), shortlists[warp_index()]);
    const int pair = token * m.n_slots() + slot;
    if (slot < m.n_slots()) d.weights[pair] = choice.value, d.peaks[pair] = 0;
    if (slot >= m.n_used) return;
    const int place = atomicAdd(d.counts + choice.expert, 1);
    d.members[choice.expert * m.input.n_tokens + place] = pair;
    if (place % d.tile_tokens == 0) {
        d.tiles[atomicAdd(d.counts + m.n_experts, 1)] = {choice.expert, place};
    }
}

// A thread looks at a pair, and its warp shrinks those that need it. Nearly always none does.
__global__ void __launch_bounds__(kShrinkThreads)
    shrink_kernel(const __grid_constant__ Dispatch d, int n_pairs) {
    const int own = int(blockIdx.x * kShrinkThreads + threadIdx.x);
    start_next_grid();
    wait_for_inputs();
    const float peak = own < n_pairs ? __uint_as_float(d.peaks[own]) : 0;
    if (peak > 0) d.weights[own] *= peak * (1 / Dispatch::kLimit);
#pragma unroll 1
    for (unsigned todo = __ballot_sync(kAllLanes, peak > 0); todo; todo &= todo - 1) {
        const int lane = __ffs(todo) - 1;
        const float factor = Dispatch::kLimit / __shfl_sync(kAllLanes, peak, lane);
        const int64_t first = int64_t(own - lane_index() + lane) * d.hidden_stride;
        for (int64_t i = first + 2 * lane_index(); i < first + d.hidden_stride; i += 2 * kWarp) {
            float2 pair = unpack_f16(at<uint32_t>(d.hidden + i));
            if (pair.x == Dispatch::kSetAside) pair.x = d.set_aside[i];
            if (pair.y == Dispatch::kSetAside) pair.y = d.set_aside[i + 1];
            at<uint32_t>(d.hidden + i) = pack_f16(factor * pair.x, factor * pair.y);
        }
    }
}

// A thread takes 8 of a token's outputs.
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Dispatch d) {
    const int token = int(blockIdx.x), row = 8 * int(blockIdx.y * kCombineThreads + threadIdx.x);
    start_next_grid();
    wait_for_inputs();
    if (row >= d.output_stride) return;
    float4 low = at<float4>(m.residual[token] + row),
           high = at<float4>(m.residual[token] + row + 4);
#pragma unroll 4
    for (int pair = token * m.n_slots(); pair < (token + 1) * m.n_slots(); ++pair) {
        const uint4 halves = at<uint4>(d.outputs + int64_t(pair) * d.output_stride + row);
        const float weight = d.weights[pair];
        const auto add = [&](uint32_t both, float& a, float& b) {
            a += weight * unpack_f16(both).x, b += weight * unpack_f16(both).y;
        };
        add(halves.x, low.x, low.y), add(halves.y, low.z, low.w);
        add(halves.z, high.x, high.y), add(halves.w, high.z, high.w);
    }
    at<float4>(m.y[token] + row) = low;
    at<float4>(m.y[token] + row + 4) = high;
}

}  // namespace

void dispatch(const Mixture& m, const Dispatch& d, void* stream) {
    const unsigned blocks = ceil_div(m.input.n_tokens, kDispatchWarps);
    launch(dispatch_kernel, {blocks, kDispatchWarps * kWarp}, stream, m, d);
}

void shrink_hidden(const Mixture& m, const Dispatch& d, void* stream) {
    const int n_pairs = m.input.n_tokens * m.n_slots();
    launch(shrink_kernel, {unsigned(ceil_div(n_pairs, kShrinkThreads)), kShrinkThreads}, stream, d,
           n_pairs);
}

void combine(const Mixture& m, const Dispatch& d, void* stream) {
    const dim3 blocks(m.input.n_tokens, ceil_div(d.output_stride, 8 * kCombineThreads));
    launch(combine_kernel, {blocks, kCombineThreads}, stream, m, d);
}

}  // namespace qn::cuda::gemm
