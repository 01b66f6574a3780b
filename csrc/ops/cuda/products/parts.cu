#include "ops/cuda/products/parts.cuh"

#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 256;

// The gaps between a projection's matrices get sums of whatever the workspace held.
template <int kSums>
__global__ void __launch_bounds__(kThreads) add_parts_kernel(const __grid_constant__ PartSum s) {
    constexpr int kAtOnce = kSums == 1 ? 12 : 3;  // parts in flight: most often all of them
    const int token = int(blockIdx.x), own = int(blockIdx.y * kThreads + threadIdx.x);
    const int index = min(own, s.width - 1);
    const float* const first = s.parts.first[token] + index;
    start_next_grid();
    wait_for_inputs();
    const float residual = s.residual.data ? s.residual[token][index] : 0;
    float terms[kAtOnce * kSums], sums[kSums] = {};
    const auto load = [&](int first_part) {
#pragma unroll
        for (int i = 0; i < kAtOnce * kSums; ++i) {
            const int part = first_part + i / kSums;
            terms[i] =
                part < s.parts.count ? first[part * s.parts.stride + i % kSums * s.up_offset] : 0;
        }
    };
    load(0);
    const float factor = norm_factor(s.parts, token);
#pragma unroll 1
    for (int next = kAtOnce;; next += kAtOnce) {
#pragma unroll
        for (int i = 0; i < kAtOnce * kSums; ++i) sums[i % kSums] += terms[i];
        if (next >= s.parts.count) break;
        load(next);
    }
    const float gate = kSums == 1 ? 1 : silu(factor * sums[0]);
    if (own < s.width) s.y[token][own] = residual + gate * (factor * sums[kSums - 1]);
}

}  // namespace

void add_parts(const PartSum& sum, void* stream) {
    const dim3 blocks(sum.n_tokens, ceil_div(sum.width, kThreads));
    launch(sum.up_offset ? add_parts_kernel<2> : add_parts_kernel<1>, {blocks, kThreads}, stream,
           sum);
}

}  // namespace qn::cuda
