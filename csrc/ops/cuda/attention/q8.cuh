// The Q8_0 format of a cache.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda {

struct Q8Block {
    __half scale;
    int8_t codes[32];
};

// Four codes to four halves. With its sign bit flipped, a code is the mantissa of 1152 + code.
__device__ __forceinline__ uint2 expand_codes(uint32_t codes, __half scale) {
    const auto pair = [&](uint32_t selector) {
        const auto biased = bit_cast<__half2>(__byte_perm(codes ^ 0x80808080u, 0x64, selector));
        return bit_cast<uint32_t>(
            __hmul2(__hsub2(biased, __float2half2_rn(1152)), __half2half2(scale)));
    };
    return {pair(0x4140), pair(0x4342)};
}

}  // namespace qn::cuda
