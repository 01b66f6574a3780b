// The matrix form on Hopper's warpgroup products, which read the inputs from shared memory once for
// four warps.
#include "ops/cuda/hopper.cuh"
#include "ops/cuda/products/matrix/block.cuh"

namespace qn::cuda::gemm {
namespace {

struct WarpgroupCores {
    static constexpr int kUnrolledHalves = 2;

    __device__ __forceinline__ static void publish() { publish_to_tensor_cores(); }

    template <class F, int kTokens, int kColumns = kTokens>
    __device__ __forceinline__ static void multiply(int n_tokens, Weights& a, Inputs<kTokens>& b,
                                                    Sums<kTokens>& sums) {
        constexpr int kGrain = kTokens == kNarrowTile ? 16 : 32;
        if constexpr (kColumns > kGrain) {
            if (n_tokens <= kColumns - kGrain) {
                return multiply<F, kTokens, kColumns - kGrain>(n_tokens, a, b, sums);
            }
        }
        settle(a);
        const uint64_t tile = b.descriptor();
        wgmma_begin();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
            wgmma_across<kColumns>(sums, a[slice],
                                   tile >> 32 << 32 | (uint32_t(tile) + b.offset(0, 16 * slice)));
        }
        wgmma_commit();
        wgmma_wait<0>(sums);
    }
};

}  // namespace

void launch_hopper(const Job& job, const Grid& grid, void* stream) {
    launch(job.tile_tokens == kNarrowTile ? product_kernel<WarpgroupCores, kNarrowTile>
                                          : product_kernel<WarpgroupCores, kHopperWideTile>,
           grid, stream, job);
}

}  // namespace qn::cuda::gemm
