// The matrix form on the tensor cores of compute capability 8.0 and up.
#include "ops/cuda/products/matrix/block.cuh"
#include "ops/cuda/products/matrix/half_sums.cuh"

namespace qn::cuda::gemm {
namespace {

struct WarpCores {
    static constexpr int kUnrolledHalves = 1;  // twice the code would gain little here

    __device__ __forceinline__ static void publish() {}

    template <class F, int kTokens>
    __device__ __forceinline__ static void multiply(int n_tokens, const Weights& a,
                                                    Inputs<kTokens>& b, Sums<kTokens>& sums) {
        constexpr int kGrain = kTokens == kNarrowTile ? 16 : 32;
#pragma unroll
        for (int first = 0; first < kTokens; first += kGrain) {
            if (first >= n_tokens) break;
            if constexpr (F::kQuantized) {
                HalfSums<1, kGrain / 8>(&a, b, first).add_to(&sums, first);
            } else {
                add_float_sums<kGrain, kTokens>(a, b, first, sums);
            }
        }
    }

    // Whoever keeps weights as floats wants their precision.
    template <int kCount, int kTokens>
    __device__ __forceinline__ static void add_float_sums(const Weights& a, Inputs<kTokens>& b,
                                                          int first, Sums<kTokens>& sums) {
        const int lane = lane_index();
#pragma unroll
        for (int slice = 0; slice < kSlices; slice += 2) {
            const __half* mine = b.element(lane % 8, 16 * slice + lane / 8 * 8);
#pragma unroll
            for (int token = first; token < first + kCount; token += 8) {
                uint32_t r[4];
                ldmatrix(r, mine + token * kPanel);
                mma_f16(sums[token / 8], a[slice], r[0], r[1]);
                mma_f16(sums[token / 8], a[slice + 1], r[2], r[3]);
            }
        }
    }
};

}  // namespace

void launch_ampere(const Job& job, const Grid& grid, void* stream) {
    launch(job.tile_tokens == kNarrowTile ? product_kernel<WarpCores, kNarrowTile>
                                          : product_kernel<WarpCores, kWideTile>,
           grid, stream, job);
}

}  // namespace qn::cuda::gemm
