// Conventions of the running softmax, which works in powers of two.
#pragma once

#include "ops/cuda/float4.cuh"

namespace qn::cuda {

// The largest score so far, before there is any. It is finite, so that subtracting it from a masked
// score of -inf gives no NaN.
inline constexpr float kNoScore = -1e30f;

// What queries are multiplied by.
template <int kDim>
__device__ __forceinline__ float query_scale() {
    return kLog2E / sqrtf(kDim);
}

// What normalises a row, which may have had no keys.
__device__ __forceinline__ float inverse_sum(float sum) {
    return sum == 0 ? 0 : fast_reciprocal(sum);
}

}  // namespace qn::cuda
