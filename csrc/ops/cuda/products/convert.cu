#include "ops/cuda/products/convert.h"

#include "ops/cuda/common.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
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
    float largest = 1e-30f;
    const auto gather = [&](int position, float (&v)[8]) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const int source = input_at(position) + input_at(i);
            float2 pair = {}, weights = {1, 1};
            if (source < c.n_in) {
                pair = at<float2>(x + source);
                if (in.norm) weights = at<float2>(in.norm + source);
            }
            squares += pair.x * pair.x + pair.y * pair.y;
            v[i] = pair.x * weights.x, v[i + 1] = pair.y * weights.y;
            const float2 sizes = c.shares_scale ? weights : make_float2(v[i], v[i + 1]);
            if (source < c.n_in) largest = fmaxf(largest, fmaxf(fabsf(sizes.x), fabsf(sizes.y)));
        }
        return squares;
    };

    float v[8], squares = 0;
    for (int position = 8 * int(threadIdx.x); position < width; position += 8 * kThreads)
        squares += gather(position, v);
    const float2 mine = make_float2(warp_sum(squares), warp_max(largest));
    if (lane_index() == 0) partial[warp_index()] = mine;
    __syncthreads();
    squares = warp_sum<kWarps>(partial[lane_index() % kWarps].x);
    largest = warp_max<kWarps>(partial[lane_index() % kWarps].y);

    const float norm_factor = in.norm ? rms_factor(squares, c.n_in, in.eps) : 1;
    const float bound = largest * (c.shares_scale ? sqrtf(float(c.n_in)) : norm_factor);
    const float factor =
        kInputRange / largest * (c.shares_scale ? norm_factor * rsqrtf(float(c.n_in)) : 1);
    if (threadIdx.x == 0 && (!c.shares_scale || token == 0))
        c.scales[token] = bound * (1 / kInputRange);
    for (int position = 8 * int(threadIdx.x); position < width; position += 8 * kThreads) {
        if (width > 8 * kThreads) gather(position, v);
        const auto pair = [&](int i) { return pack_f16(factor * v[i], factor * v[i + 1]); };
        at<uint4>(c.halves + int64_t(token) * width + position) =
            make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
}

// It does not let the next grid start early.
__global__ void __launch_bounds__(kThreads)
    round_kernel(const uint4* floats, uint4* halves, int count) {
    const int index = int(blockIdx.x * kThreads + threadIdx.x), own = min(index, count - 1);
    const auto a = bit_cast<float4>(load_once(floats + 2 * own)),
               b = bit_cast<float4>(load_once(floats + 2 * own + 1));
    wait_for_inputs();
    if (index < count)
        halves[index] = {pack_f16(a.x, a.y), pack_f16(a.z, a.w), pack_f16(b.x, b.y),
                         pack_f16(b.z, b.w)};
    __threadfence();
}

}  // namespace

void round_to_halves(const Matrix& floats, void* halves, void* stream) {
    const int count = floats.n_in / 8 * floats.n_out;
    launch(round_kernel, {unsigned(ceil_div(count, kThreads)), kThreads}, stream,
           reinterpret_cast<const uint4*>(floats.data), static_cast<uint4*>(halves), count);
}

void convert(const Conversion& c, void* stream) {
    launch(convert_kernel, {unsigned(c.input.n_tokens), kThreads}, stream, c);
}

}  // namespace qn::cuda
