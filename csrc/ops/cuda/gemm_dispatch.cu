// Sends tokens to their experts, and gathers the results.
#include "ops/cuda/choice.cuh"
#include "ops/cuda/gemm_experts.cuh"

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
    const Choice choice = fill_slots(m, token);
    const int pair = token * m.n_slots() + slot;
    if (slot < m.n_slots()) d.weights[pair] = choice.value / Dispatch::kShrink;
    if (slot >= m.n_used) return;
    const int place = atomicAdd(d.counts + choice.expert, 1);
    d.members[choice.expert * m.input.n_tokens + place] = pair;
    if (place % d.tile_tokens == 0) {
        d.tiles[atomicAdd(d.counts + m.n_experts, 1)] = {choice.expert, place};
    }
}

// A thread takes 8 of a token's outputs: rows r to r + 3, and r + 8 to r + 11.
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Dispatch d) {
    const int token = int(blockIdx.x), first = 8 * int(blockIdx.y * kCombineThreads + threadIdx.x);
    const int row = first / 16 * 16 + first % 16 / 2;
    start_next_grid();
    wait_for_inputs();
    if (first >= d.output_stride) return;
    float4 upper = at<float4>(m.residual[token] + row),
           lower = at<float4>(m.residual[token] + row + 8);
#pragma unroll 4
    for (int pair = token * m.n_slots(); pair < (token + 1) * m.n_slots(); ++pair) {
        const uint4 halves = at<uint4>(d.outputs + int64_t(pair) * d.output_stride + first);
        const float weight = d.weights[pair];
        const auto add = [&](uint32_t both, float& a, float& b) {
            a += weight * unpack_f16(both).x, b += weight * unpack_f16(both).y;
        };
        add(halves.x, upper.x, lower.x), add(halves.y, upper.y, lower.y);
        add(halves.z, upper.z, lower.z), add(halves.w, upper.w, lower.w);
    }
    at<float4>(m.y[token] + row) = upper;
    at<float4>(m.y[token] + row + 8) = lower;
}

}  // namespace

Dispatch::Dispatch(const Mixture& m, void* workspace) {
    const int n_tokens = m.input.n_tokens, n_routed = n_tokens * m.n_used;
    const size_t n_pairs = size_t(n_tokens) * m.n_slots();
    const int pitch = std::max(up_pitch(m), down_pitch(m));
    // Experts differ in popularity, so tiles leave room above the average.
    tile_tokens = 128;
    while (tile_tokens > 32 &&
           (3 * n_routed <= tile_tokens * m.n_experts ||
            size_t(Layout(tile_tokens, pitch, m.input.books).bytes) > current_gpu().shared_bytes)) {
        tile_tokens /= 2;
    }
    tile_tokens = knob("E_TOKENS", tile_tokens);
    n_shared_tiles = m.has_shared() ? ceil_div(n_tokens, tile_tokens) : 0;
    const int n_busy = std::min(m.n_experts, n_routed);
    max_tiles = n_shared_tiles + n_busy + (n_routed - n_busy) / tile_tokens;
    hidden_stride = std::max(m.down[0].n_chunks(), m.down[1].n_chunks()) * kChunk;
    output_stride = m.down[0].n_out;

    Carver carver(workspace);
    weights = carver.take<float>(n_pairs);
    counts = carver.take<int>(m.n_experts + 1);
    members = carver.take<int>(size_t(m.n_experts) * n_tokens);
    tiles = carver.take<Tile>(max_tiles);
    hidden = carver.take<uint16_t>(n_pairs * hidden_stride);
    // The inputs are spent before the first output is written.
    inputs = outputs = carver.take<uint16_t>(
        std::max(n_pairs * output_stride, size_t(n_tokens) * m.gate[0].n_chunks() * kChunk));
    bytes = carver.used();
}

void dispatch(const Mixture& m, const Dispatch& d, void* stream) {
    convert({m.input, m.gate[0].n_in, d.inputs, nullptr, d.counts, m.n_experts + 1}, stream);
    const unsigned blocks = ceil_div(m.input.n_tokens, kDispatchWarps);
    launch(dispatch_kernel, {blocks, kDispatchWarps * kWarp}, stream, m, d);
}

void combine(const Mixture& m, const Dispatch& d, void* stream) {
    const dim3 blocks(m.input.n_tokens, ceil_div(d.output_stride, 8 * kCombineThreads));
    launch(combine_kernel, {blocks, kCombineThreads}, stream, m, d);
}

}  // namespace qn::cuda::gemm
