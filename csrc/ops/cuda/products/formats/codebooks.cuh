// The formats that look one weight up, or four at a time.
#pragma once

#include <cstddef>

#include "ops/cuda/products/formats/format.cuh"

namespace qn::cuda::format {

template <ggml_type kType, int kChunkBytes, int kAlignment, int kBookBytes_, int kScaled = 32>
struct Coded : Quantized<kType, kChunkBytes, kAlignment, 128, kScaled> {
    static constexpr int kBookBytes = kBookBytes_;
};

// It makes their count even.
__device__ __forceinline__ uint32_t with_eighth_sign(uint32_t seven) {
    return seven | (__popc(seven) & 1) << 7;
}

// Looks up the 32 nibbles at p, low ones first, in a table that byte permutes hold in registers.
__device__ __forceinline__ void look_up_nibbles(const uint8_t* p, const uint8_t (&codebook)[16],
                                                uint32_t (&q)[8]) {
    const Words<4> words(p);
    const uint4 table = at<uint4>(codebook);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint32_t index = words(i) & 0x77777777;
        const uint32_t upper = (words(i) >> 1 & 0x44444444) | 0x32103210;
        const auto four = [&](int shift) {
            return __byte_perm(__byte_perm(table.x, table.y, index >> shift),
                               __byte_perm(table.z, table.w, index >> shift), upper >> shift);
        };
        q[i] = __byte_perm(four(0), four(16), 0x6420);
        q[i + 4] = __byte_perm(four(0), four(16), 0x7531);
    }
}

// Mirrors about 128 those of four biased bytes whose bit is set in the low nibble of `signs`.
__device__ __forceinline__ uint32_t negate(const uint8_t (&biased)[4], uint32_t signs) {
    const uint32_t ones = (signs & 15) * 0x00204081 & kEachByte;
    return (at<uint32_t>(biased) ^ ones * 255) + ones;
}

// d; 16 bytes of indices
struct IQ4_NL : Coded<GGML_TYPE_IQ4_NL, 144, 4, offsetof(Codebooks, iq3_xxs)> {
    QN_DECODE {
        const uint8_t* block = chunk + 18 * (2 * quarter + half);
        Group group{{}, {load_half(block)}, {}};
        look_up_nibbles(block + 2, books->iq4, group.q);
        return group;
    }
};

// d; the upper 2 and the lower 4 bits of eight scales; 128 bytes of indices
struct IQ4_XS : Coded<GGML_TYPE_IQ4_XS, 136, 8, offsetof(Codebooks, iq3_xxs)> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const uint2 header = at<uint2>(chunk);
        const int scale = (header.y >> 4 * index & 15) | (header.x >> (16 + 2 * index) & 3) << 4;
        Group group{{}, {unpack_f16(header.x).x * float(scale - 32)}, {}};
        look_up_nibbles(chunk + 8 + 16 * index, books->iq4, group.q);
        return group;
    }
};

// An exponent; 16 bytes of indices into a table of doubled values
struct MXFP4 : Coded<GGML_TYPE_MXFP4, 136, 2, offsetof(Codebooks, iq3_xxs)> {
    QN_DECODE {
        const uint8_t* block = chunk + 17 * (2 * quarter + half);
        Group group{{}, {0.5f * __uint_as_float(uint32_t(*block) << 23)}, {}};
        look_up_nibbles(block + 1, books->fp4, group.q);
        return group;
    }
};

// For each quarter: four scales as unsigned E4M3, and for each of them 8 bytes of indices
struct NVFP4 : Coded<GGML_TYPE_NVFP4, 144, 4, offsetof(Codebooks, iq3_xxs), 16> {
    QN_DECODE {
        const uint8_t* block = chunk + 36 * quarter;
        uint32_t q[8];
        look_up_nibbles(block + 4 + 16 * half, books->fp4, q);
        const auto scale = [&](int i) {
            // Its bits are those of a half that is 256 times smaller, and the table is doubled.
            const uint32_t code = block[2 * half + i];
            return code == 127 ? 0 : 128 * unpack_f16((code & 127) << 7).x;
        };
        return {{q[0], q[1], q[4], q[5], q[2], q[3], q[6], q[7]}, {scale(0), scale(1)}, {}};
    }
};

// d; 64 indices of four weights; for each group, four times 7 signs and a scale
struct IQ3_XXS : Coded<GGML_TYPE_IQ3_XXS, 98, 2, offsetof(Codebooks, iq3_s)> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const Words<2> qs(chunk + 2 + 8 * index);
        const uint32_t packed = Words<1>(chunk + 66 + 4 * index)(0);
        Group group{{}, {load_half(chunk) * (0.25f + 0.5f * float(packed >> 28))}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t signs = with_eighth_sign(packed >> i / 2 * 7 & 127);
            group.q[i] = negate(books->iq3_xxs[qs(i / 4) >> i % 4 * 8 & 255], signs >> i % 2 * 4);
        }
        return group;
    }
};

// d; 64 indices of four weights; their ninth bits; 256 signs; eight scales of 4 bits
struct IQ3_S : Coded<GGML_TYPE_IQ3_S, 110, 2, offsetof(Codebooks, iq2_xxs)> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const Words<2> qs(chunk + 2 + 8 * index);
        const uint32_t ninth = chunk[66 + index], signs = Words<1>(chunk + 74 + 4 * index)(0);
        const int scale = chunk[106 + quarter] >> 4 * half & 15;
        Group group{{}, {load_half(chunk) * float(2 * scale + 1)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t entry = (qs(i / 4) >> i % 4 * 8 & 255) | (ninth << (8 - i) & 256);
            group.q[i] = negate(books->iq3_s[entry], signs >> 4 * i);
        }
        return group;
    }
};

}  // namespace qn::cuda::format
