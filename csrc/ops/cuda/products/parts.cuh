#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/products/parts.h"

namespace qn::cuda {

// What a row's sum must be multiplied by. The whole warp must call.
__device__ __forceinline__ float norm_factor(const Parts& parts, int row) {
    if (!parts.squares.data) return 1;
    float squares = 0;
#pragma unroll 1
    for (int i = lane_index(); i * kChunk < parts.n_in; i += kWarp)
        squares += parts.squares[row][i];
    return rms_factor(warp_sum(squares), parts.n_in, parts.eps);
}

}  // namespace qn::cuda
