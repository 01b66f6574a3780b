// What the sampling kernels share: each block holds a slice of a row in its registers.
#pragma once

#include <cfloat>

#include "ops/cuda/common.cuh"
#include "ops/cuda/sampling/selection.h"

namespace qn::cuda::sampling {

inline constexpr int kWarps = 8, kThreads = kWarps * kWarp, kEach = 16, kSlice = kThreads * kEach;

struct SliceTotals {
    float max, min;
    float mass;  // sum of exp(logit - max)
};

// Reductions over a block, at one barrier each. All its threads must call, and all get the result.
class Block {
public:
    using Posts = uint32_t[2][kWarps];

    __device__ __forceinline__ explicit Block(Posts& posts) : posts_(posts) {}

    // Gives lane w the value of warp w's last lane, and zero to the other lanes.
    __device__ __forceinline__ uint32_t share(uint32_t value) {
        turn_ ^= 1;
        if (lane_index() == kWarp - 1) posts_[turn_][warp_index()] = value;
        __syncthreads();
        return lane_index() < kWarps ? posts_[turn_][lane_index()] : 0;
    }

    __device__ __forceinline__ uint32_t largest(uint32_t x) {
        return __reduce_max_sync(kAllLanes, share(__reduce_max_sync(kAllLanes, x)));
    }

    __device__ __forceinline__ uint32_t sum(uint32_t x) {
        return __reduce_add_sync(kAllLanes, share(__reduce_add_sync(kAllLanes, x)));
    }

    __device__ __forceinline__ float sum(float x) {
        return warp_sum(__uint_as_float(share(__float_as_uint(warp_sum(x)))));
    }

private:
    Posts& posts_;
    int turn_ = 0;
};

// Writes the rows' headers, and fills the bins of those that ask, which must be zero.
void launch_tail(const Selection& s, const SliceTotals* totals, void* stream);

}  // namespace qn::cuda::sampling
