// A block for each row, or half of one.
#include "ops/cuda/rows/rows.h"

#include "ops/cuda/common.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    take(const Rows x, const int32_t* indices, int width, float* y) {
    const float* const from = x[indices[blockIdx.x]];
    start_next_grid();
    wait_for_inputs();
    for (int i = threadIdx.x; i < width; i += kThreads)
        y[int64_t(blockIdx.x) * width + i] = from[i];
}

// Two norms in a row need only two sums over the input: those of x^2 and of (x w)^2.
__global__ void __launch_bounds__(kThreads) pair(const PairArgs args) {
    __shared__ float sums[2][kThreads / kWarp];
    const int row = blockIdx.x, width = args.width;
    const bool is_hidden = blockIdx.y == 1;
    const int source = is_hidden ? args.sources[row] - args.n_carried : 0;
    const float* const from = !is_hidden   ? args.embedded[row]
                              : source < 0 ? args.carried[source + args.n_carried]
                                           : args.x[source];
    const float* const first_norm = is_hidden && source >= 0 ? args.output_norm : nullptr;
    const auto weighted = [&](int i) { return first_norm ? from[i] * first_norm[i] : from[i]; };
    start_next_grid();
    wait_for_inputs();

    float plain = 0, squares = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += kThreads)
        plain += from[i] * from[i], squares += weighted(i) * weighted(i);
    plain = warp_sum(plain), squares = warp_sum(squares);
    if (lane_index() == 0) sums[0][warp_index()] = plain, sums[1][warp_index()] = squares;
    __syncthreads();
    const auto total = [&](int which) {
        return warp_sum<kThreads / kWarp>(sums[which][lane_index() % (kThreads / kWarp)]);
    };
    plain = total(0), squares = total(1);
    float scale = first_norm ? rms_factor(plain, width, args.eps) : 1;
    scale *= rms_factor(squares * scale * scale, width, args.eps);

    const float* const norm = is_hidden ? args.hidden_norm : args.embedding_norm;
    float* const y = args.y + (2 * int64_t(row) + is_hidden) * width;
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += kThreads) y[i] = weighted(i) * scale * norm[i];
}

}  // namespace

void take_rows(Rows x, const int32_t* indices, int width, int count, float* y, void* stream) {
    launch(take, {dim3(count), kThreads}, stream, x, indices, width, y);
}

void pair_rows(const PairArgs& args, void* stream) {
    launch(pair, {dim3(args.n_rows, 2), kThreads}, stream, args);
}

}  // namespace qn::cuda
