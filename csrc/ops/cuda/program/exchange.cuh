// How blocks hand results to each other. A result is its own flag: a float of the exchange has all
// its bits set until it is published, once in a program. That takes one trip to L2 and back, where
// a fence and a counter would take three.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

inline constexpr uint32_t kUnpublished = ~0u;

__device__ __forceinline__ void publish(float* to, float x) {
    store_relaxed(to, __uint_as_float(min(__float_as_uint(x), kUnpublished - 1)));
}

// By one warp of each block.
__device__ __forceinline__ void unpublish(float* values, int n_tokens, int count) {
#pragma unroll 1
    for (; n_tokens > 0; --n_tokens, values += kTokenStride) {
#pragma unroll 1
        for (int i = 4 * (blockIdx.x * kWarp + lane_index()); i < count; i += 4 * kWarp * gridDim.x)
            at<uint4>(values + i) = {kUnpublished, kUnpublished, kUnpublished, kUnpublished};
    }
}

// An unpublished word can count the warps that have come to some point.
__device__ __forceinline__ void count_in(float* counter) {
    __syncwarp();
    if (lane_index() == 0) increment_relaxed(counter);
}

__device__ __forceinline__ void await_count(const float* counter, unsigned n_warps) {
    while (__float_as_uint(load_relaxed(counter)) != kUnpublished + n_warps) yield();
    __syncwarp();
}

// A warp repeats read(), which returns a struct of what load_relaxed() gave it, until that is
// complete in all lanes. Lanes that left the loop one by one would be slow to join again.
template <class Read>
__device__ __forceinline__ auto await(Read read, bool is_published = true) {
    using Result = decltype(read());
    struct Words {
        uint32_t all[sizeof(Result) / 4];
    };
    while (true) {
        const Result result = read();
        uint32_t top = 0;
#pragma unroll
        for (const uint32_t word : bit_cast<Words>(result).all) top = max(top, word);
        const bool is_missing = top == kUnpublished && is_published;
        if (is_missing) yield();
        if (!__any_sync(kAllLanes, is_missing)) return result;
    }
}

}  // namespace qn::cuda::program
