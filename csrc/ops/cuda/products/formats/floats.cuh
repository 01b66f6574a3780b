// The formats that are not quantised.
#pragma once

#include "ops/cuda/products/formats/format.cuh"

namespace qn::cuda::format {

struct F32 : Floating<GGML_TYPE_F32, 4> {
    static __device__ __forceinline__ void load(const uint8_t* p, float (&w)[8]) {
        uint32_t words[8];
        load_aligned(p, words);
#pragma unroll
        for (int i = 0; i < 8; ++i) w[i] = __uint_as_float(words[i]);
    }
};

template <ggml_type kType>
struct Float16 : Floating<kType, 2> {
    static __device__ __forceinline__ void load(const uint8_t* p, float (&w)[8]) {
        const uint4 v = at<uint4>(p);
        const uint32_t pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = kType == GGML_TYPE_F16
                                    ? unpack_f16(pairs[i])
                                    : make_float2(__uint_as_float(pairs[i] << 16),
                                                  __uint_as_float(pairs[i] & 0xffff0000));
            w[2 * i] = pair.x, w[2 * i + 1] = pair.y;
        }
    }
};

// With its fields moved to those of a half, a byte is a 256th of its value.
struct F8_E4M3 : Floating<GGML_TYPE_F8_E4M3, 1> {
    static __device__ __forceinline__ void load(const uint8_t* p, float (&w)[8]) {
        const uint2 v = at<uint2>(p);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t high = __byte_perm(i < 2 ? v.x : v.y, 0, i % 2 ? 0x3424 : 0x1404);
            const auto small = bit_cast<__half2>(blend(0x3f803f80, high >> 1, high & 0x80008000));
            const float2 pair = __half22float2(__hmul2(small, __float2half2_rn(256)));
            w[2 * i] = pair.x, w[2 * i + 1] = pair.y;
        }
    }
};

using F16 = Float16<GGML_TYPE_F16>;
using BF16 = Float16<GGML_TYPE_BF16>;

}  // namespace qn::cuda::format
