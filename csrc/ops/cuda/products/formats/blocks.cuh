// The linear formats with one scale for each block of 32 to 128 weights.
#pragma once

#include "ops/cuda/products/formats/format.cuh"

namespace qn::cuda::format {

// d; 128 signs
struct Q1_0 : Quantized<GGML_TYPE_Q1_0, 36, 2, 1> {
    QN_DECODE {
        const uint8_t* block = chunk + 18 * (quarter / 2);
        const uint32_t signs = Words<1>(block + 2 + quarter % 2 * 8 + 4 * half)(0);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = (signs >> 4 * i & 15) * 0x00408102 & 2 * kEachByte;
        return group;
    }
};

// d; 64 fields of 2 bits
struct Q2_0 : Quantized<GGML_TYPE_Q2_0, 72, 2, 1> {
    QN_DECODE {
        const uint8_t* block = chunk + 18 * quarter;
        const Words<2> qs(block + 2 + 8 * half);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t pairs = (qs(i / 4) >> i % 4 * 8 & 255) * 0x1001 & 0x000f000f;
            group.q[i] = pairs * 0x41 & 3 * kEachByte;
        }
        return group;
    }
};

// d; 16 bytes of nibbles
struct Q4_0 : Quantized<GGML_TYPE_Q4_0, 144, 4, 8> {
    QN_DECODE {
        const uint8_t* block = chunk + 18 * (2 * quarter + half);
        const Words<4> qs(block + 2);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = qs(i % 4, i / 4 * 4) & kNibbles;
        return group;
    }
};

// d, m; 16 bytes of nibbles
struct Q4_1 : Quantized<GGML_TYPE_Q4_1, 160, 8, 0> {
    QN_DECODE {
        const uint32_t* block = &at<uint32_t>(chunk + 20 * (2 * quarter + half));
        const float2 dm = unpack_f16(block[0]);
        Group group{{}, {dm.x}, {-dm.y}};
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = block[1 + i % 4] >> i / 4 * 4 & kNibbles;
        return group;
    }
};

// Moves bits 4 i to 4 i + 3 to bit 4 of a byte each.
__device__ __forceinline__ uint32_t fifth_bits(uint32_t bits, int i) {
    return (bits >> 4 * i & 15) * 0x02040810 & 16 * kEachByte;
}

// d; 32 fifth bits; 16 bytes of nibbles. Mixes use it for rows that K blocks do not divide.
struct Q5_0 : Quantized<GGML_TYPE_Q5_0, 176, 4, 16> {
    QN_DECODE {
        const uint8_t* block = chunk + 22 * (2 * quarter + half);
        const Words<5> words(block + 2);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i)
            group.q[i] = (words(1 + i % 4, i / 4 * 4) & kNibbles) | fifth_bits(words(0), i);
        return group;
    }
};

// d, m; 32 fifth bits; 16 bytes of nibbles
struct Q5_1 : Quantized<GGML_TYPE_Q5_1, 192, 8, 0> {
    QN_DECODE {
        const uint2* block = &at<uint2>(chunk + 24 * (2 * quarter + half));
        const uint2 header = block[0], first = block[1], second = block[2];
        const uint32_t qs[4] = {first.x, first.y, second.x, second.y};
        const float2 dm = unpack_f16(header.x);
        Group group{{}, {dm.x}, {-dm.y}};
#pragma unroll
        for (int i = 0; i < 8; ++i)
            group.q[i] = (qs[i % 4] >> i / 4 * 4 & kNibbles) | fifth_bits(header.y, i);
        return group;
    }
};

// d; 32 signed bytes
struct Q8_0 : Quantized<GGML_TYPE_Q8_0, 272, 4, 128> {
    QN_DECODE {
        const uint8_t* block = chunk + 34 * (2 * quarter + half);
        const Words<8> qs(block + 2);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = qs(i) ^ 128 * kEachByte;
        return group;
    }
};

}  // namespace qn::cuda::format
