// Turns tokens into the matrix form's operand, and its partial sums into results.
#include "ops/cuda/common.cuh"
#include "ops/cuda/launch.h"
#include "ops/cuda/products/gemm.h"

namespace qn::cuda::gemm {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ Conversion c) {
    __shared__ float2 partial[kWarps];
    const ProductInput& in = c.input;
    const int token = int(blockIdx.x), width = round_up(c.n_in, kChunk);
    const float* x = in.x[token];
    start_next_grid();
    wait_for_inputs();
    if (token == 0) {
        for (int i = int(threadIdx.x); i < c.n_counters; i += kThreads) c.counters[i] = 0;
    }

    // Gives v the 8 inputs from a position on, times the norm's weights; returns their raw squares.
    const auto gather = [&](int position, float (&v)[8]) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const int source = input_at(position) + i / 2 * kQuarter;
            float2 pair = {}, weights = {1, 1};
            if (source < c.n_in) {
                pair = at<float2>(x + source);
                if (in.norm) weights = at<float2>(in.norm + source);
            }
            squares += pair.x * pair.x + pair.y * pair.y;
            v[i] = pair.x * weights.x, v[i + 1] = pair.y * weights.y;
        }
        return squares;
    };

    float v[8], squares = 0, largest = 1e-30f;
    for (int position = 8 * int(threadIdx.x); position < width; position += 8 * kThreads) {
        squares += gather(position, v);
#pragma unroll
        for (float value : v) largest = fmaxf(largest, fabsf(value));
    }
    const float2 mine = make_float2(warp_sum(squares), warp_max(largest));
    if (lane_index() == 0) partial[warp_index()] = mine;
    __syncthreads();
    squares = warp_sum<kWarps>(partial[lane_index() % kWarps].x);
    largest = warp_max<kWarps>(partial[lane_index() % kWarps].y);

    float factor = in.norm ? rms_factor(squares, c.n_in, in.eps) : 1;
    if (c.scales) {
        constexpr float kRange = 16384;
        if (threadIdx.x == 0) c.scales[token] = factor * largest * (1 / kRange);
        factor = kRange / largest;
    }
    for (int position = 8 * int(threadIdx.x); position < width; position += 8 * kThreads) {
        if (width > 8 * kThreads) gather(position, v);
        const auto pair = [&](int i) { return pack_f16(factor * v[i], factor * v[i + 1]); };
        at<uint4>(c.halves + int64_t(token) * width + position) =
            make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
}

// The gaps between matrices get sums of whatever the workspace held.
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ Projection p, const __grid_constant__ Partition s) {
    const int token = int(blockIdx.x), row = int(blockIdx.y * kThreads + threadIdx.x);
    start_next_grid();
    wait_for_inputs();
    if (row >= s.width) return;
    float sum = p.residual.data ? p.residual[token][row] : 0;
#pragma unroll 8
    for (int part = 0; part < s.n_parts; ++part) {
        sum += s.parts[(int64_t(part) * p.input.n_tokens + token) * s.part_stride + row];
    }
    p.y[token][row] = sum;
}

}  // namespace

void add_parts(const Projection& p, const Partition& partition, void* stream) {
    const dim3 blocks(p.input.n_tokens, ceil_div(partition.width, kThreads));
    launch(add_parts_kernel, {blocks, kThreads}, stream, p, partition);
}

void convert(const Conversion& c, void* stream) {
    launch(convert_kernel, {unsigned(c.input.n_tokens), kThreads}, stream, c);
}

}  // namespace qn::cuda::gemm
