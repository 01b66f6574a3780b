// Turns the partial sums of a split projection into its results.
#include "ops/cuda/common.cuh"
#include "ops/cuda/products/matrix/gemm.h"

namespace qn::cuda::gemm {
namespace {

constexpr int kThreads = 256;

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

}  // namespace qn::cuda::gemm
