// The linear formats whose blocks are chunks, with scales in two levels.
#pragma once

#include "ops/cuda/products/formats/format.cuh"

namespace qn::cuda::format {

// A half times byte i, exactly and without a conversion: a byte under 0x4b is the float 2^23 +
// byte.
__device__ __forceinline__ float times_byte(float d, uint32_t bytes, int i) {
    return fmaf(d, __uint_as_float(__byte_perm(0x4b000000, bytes, 0x3004 + i)), -0x1p23f * d);
}

// The header of Q4_K and Q5_K: two halves, then eight scales and eight mins of 6 bits.
__device__ __forceinline__ void read_scale_and_min(const uint8_t* chunk, int quarter, int half,
                                                   Group& group) {
    const uint4 header = at<uint4>(chunk);
    // Bytes 0 and 1 become this quarter's scales, and bytes 2 and 3 its mins.
    const uint32_t pick = quarter % 2 ? 0x7632 : 0x5410;
    const uint32_t early = __byte_perm(header.y, header.z, pick);
    const uint32_t late = blend(kNibbles, __byte_perm(header.w, header.w >> 4, pick), early >> 2);
    const uint32_t fields = (quarter < 2 ? early : late) & 63 * kEachByte;
    const float2 d = unpack_f16(header.x);
    group.scale[0] = times_byte(d.x, fields, half);
    group.min[0] = times_byte(d.y, fields, 2 + half);
}

// 16 bytes of scale and min; 64 of 2-bit fields; d, dmin
struct Q2_K : Quantized<GGML_TYPE_Q2_K, 84, 4, 0, 16> {
    QN_DECODE {
        const uint8_t* qs = chunk + 16 + quarter / 2 * 32;
        const uint32_t scales = at<uint32_t>(chunk + 4 * quarter) >> 16 * half;
        const float2 d = unpack_f16(at<uint32_t>(chunk + 80));
        Group group{{},
                    {d.x * float(scales & 15), d.x * float(scales >> 8 & 15)},
                    {d.y * float(scales >> 4 & 15), d.y * float(scales >> 12 & 15)}};
        const int shift = quarter % 2 * 4 + 2 * half;
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = at<uint32_t>(qs + 4 * i) >> shift & 3 * kEachByte;
        return group;
    }
};

// 32 bytes of third bits; 64 of 2-bit fields; 12 of 6-bit scales; d
struct Q3_K : Quantized<GGML_TYPE_Q3_K, 110, 2, 4, 16> {
    QN_DECODE {
        const Words<8> third(chunk), qs(chunk + 32 + quarter / 2 * 32);
        const uint32_t low = at<uint16_t>(chunk + 96 + quarter % 2 * 4 + 2 * half);
        const uint32_t high = at<uint16_t>(chunk + 104 + 2 * half);
        const uint32_t scales = (low >> quarter / 2 * 4 & 0x0f0f) | (high >> 2 * quarter & 0x0303)
                                                                        << 4;
        const float d = load_half(chunk + 108);
        Group group{{}, {d * float(int(scales & 255) - 32), d * float(int(scales >> 8) - 32)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.q[i] = (qs(i, quarter % 2 * 4 + 2 * half) & 3 * kEachByte) |
                         move_bit(third(i), 2 * quarter + half, 2);
        }
        return group;
    }
};

// The header; 128 bytes of nibbles
struct Q4_K : Quantized<GGML_TYPE_Q4_K, 144, 16, 0> {
    static constexpr int kSecondGain = 16;
    QN_DECODE {
        Group group{};
        read_scale_and_min(chunk, quarter, half, group);
        load_aligned(chunk + 16 + 32 * quarter, group.q);
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] &= kNibbles << 4 * half;
        return group;
    }
};

// The header; 32 bytes of fifth bits; 128 of nibbles
struct Q5_K : Quantized<GGML_TYPE_Q5_K, 176, 16, 0> {
    QN_DECODE {
        Group group{};
        uint32_t fifth[8];
        read_scale_and_min(chunk, quarter, half, group);
        load_aligned(chunk + 16, fifth);
        load_aligned(chunk + 48 + 32 * quarter, group.q);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.q[i] =
                blend(kNibbles, group.q[i] >> 4 * half, move_bit(fifth[i], 2 * quarter + half, 4));
        }
        return group;
    }
};

// 128 bytes of nibbles; 64 of the upper 2 bits; 16 signed scales; d
struct Q6_K : Quantized<GGML_TYPE_Q6_K, 210, 2, 32, 16> {
    QN_DECODE {
        const int side = quarter / 2, odd = quarter % 2;
        const Words<8> low(chunk + 64 * side + 32 * half);
        // Even quarters must shift their upper bits left, so they start two bytes early.
        const Words<8> high(chunk + 126 + 32 * side + 2 * odd);
        Group group = scales(chunk, quarter, half);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.q[i] = blend(kNibbles, low(i, 4 * odd),
                               high(i, 12 - 12 * odd + 2 * half) & 0x30 * kEachByte);
        }
        return group;
    }

    // In decode() two lanes read each word, and eight rows meet in the banks. Here neither happens.
    static constexpr bool kHasAcross = true;
    static __device__ __forceinline__ Group decode_across(const uint8_t* chunk, int quarter,
                                                          int half) {
        Group group = scales(chunk, quarter, half);
        const Words<45> words(chunk + 4 * quarter);  // of which the compiler loads half
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int part = i / 2, side = i % 2;
            const uint32_t high =
                blend(0x33 * kEachByte, words(32 + 8 * side + 4 * part, 2 * half), 0);
            const int low = 16 * side + 8 * half + 4 * part;
            group.q[4 * part + 2 * side] = blend(kNibbles, words(low), high << 4);
            group.q[4 * part + 2 * side + 1] = blend(kNibbles, words(low, 4), high);
        }
        return group;
    }

    static __device__ __forceinline__ Group scales(const uint8_t* chunk, int quarter, int half) {
        const int8_t* mine = &at<int8_t>(chunk + 192 + 4 * quarter + 2 * half);
        const float d = load_half(chunk + 208);
        return {{}, {d * float(mine[0]), d * float(mine[1])}, {}};
    }
};

}  // namespace qn::cuda::format
