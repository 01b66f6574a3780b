// Values may have any size, so halves count them in a power of two that makes the largest about 16.
// That leaves room for a state 2,000 times larger, and for parts 200,000 times smaller.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda {

// For the largest of the warp's magnitudes, which order as their bits do.
__device__ __forceinline__ float warp_unit(float magnitude) {
    const uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(magnitude));
    return fminf(fmaxf(__uint_as_float(bits & 0x7f800000) / 16, 0x1p-100f), 0x1p100f);
}

// Exact, for a power of two.
__device__ __forceinline__ float per_unit(float unit) {
    return __uint_as_float(0x7f000000 - __float_as_uint(unit));
}

}  // namespace qn::cuda
