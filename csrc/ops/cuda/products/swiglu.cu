#include "ops/cuda/common.cuh"
#include "ops/cuda/launch.h"
#include "ops/cuda/products/products.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 256, kEach = 4;

__global__ void __launch_bounds__(kThreads)
    swiglu_kernel(TokenRows gate, TokenRows up, TokenRows scale, TokenRows y, int width) {
    const int token = int(blockIdx.x), first = int(blockIdx.y * kEach * kThreads + threadIdx.x);
    start_next_grid();
    wait_for_inputs();
    const float factor = scale.data ? sigmoid(*scale[token]) : 1;
    float results[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        const int j = min(first + i * kThreads, width - 1);
        results[i] = silu(gate[token][j]) * up[token][j] * factor;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        if (first + i * kThreads < width) y[token][first + i * kThreads] = results[i];
    }
}

}  // namespace

void launch_swiglu(TokenRows gate, TokenRows up, TokenRows scale, TokenRows y, int width,
                   int n_tokens, void* stream) {
    const dim3 blocks(n_tokens, ceil_div(width, kEach * kThreads));
    launch(swiglu_kernel, {blocks, kThreads}, stream, gate, up, scale, y, width);
}

}  // namespace qn::cuda
