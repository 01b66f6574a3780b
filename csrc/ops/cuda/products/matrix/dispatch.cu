// Sends tokens to their experts, and gathers the results.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/matrix/gemm.h"

namespace qn::cuda::gemm {
namespace {

constexpr int kDispatchWarps = 4, kCombineThreads = 128;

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
    if (slot < m.n_slots()) d.weights[pair] = choice.value / Dispatch::kShrink;
    if (slot >= m.n_used) return;
    const int place = atomicAdd(d.counts + choice.expert, 1);
    d.members[choice.expert * m.input.n_tokens + place] = pair;
    if (place % d.tile_tokens == 0) {
        d.tiles[atomicAdd(d.counts + m.n_experts, 1)] = {choice.expert, place};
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

void combine(const Mixture& m, const Dispatch& d, void* stream) {
    const dim3 blocks(m.input.n_tokens, ceil_div(d.output_stride, 8 * kCombineThreads));
    launch(combine_kernel, {blocks, kCombineThreads}, stream, m, d);
}

}  // namespace qn::cuda::gemm
