// The formats that look eight weights up at a time. A weight is one of three levels.
#pragma once

#include "ops/cuda/products/formats/codebooks.cuh"

namespace qn::cuda::format {

// A nibble for each weight of an entry of Codebooks, as byte permutes take them.
__device__ __forceinline__ uint32_t levels_of(uint32_t entry) {
    return (entry | entry << 14) & 0x33333333;
}

// Sets the i-th eight weights of a group. `signs` has a bit for each.
__device__ __forceinline__ void set_iq2(Group& group, int i, uint32_t entry, uint32_t signs) {
    constexpr uint32_t kPositive = 0xab9988, kNegative = 0x556778;  // 128 and 8, 25 or 43
    const uint32_t pairs = (signs * 0x1001 & 0x000f000f) * 0x41 & 0x03030303;
    const uint32_t selectors = levels_of(entry) | (pairs * 0x24 & 0x44444444);
    group.q[2 * i] = __byte_perm(kPositive, kNegative, selectors);
    group.q[2 * i + 1] = __byte_perm(kPositive, kNegative, selectors >> 16);
}

// The levels -1, 0 and 1 lie an eighth higher or lower, so the weights count eighths.
__device__ __forceinline__ void set_iq1(Group& group, int i, uint32_t entry, bool is_lower) {
    const uint32_t table = is_lower ? 0x877f77 : 0x898179, selectors = levels_of(entry);
    group.q[2 * i] = __byte_perm(table, 0, selectors);
    group.q[2 * i + 1] = __byte_perm(table, 0, selectors >> 16);
}

__device__ __forceinline__ float odd_eighths(float d, uint32_t n) {
    return d * (0.125f + 0.25f * float(n));
}

// d; for each group, four indices, four times 7 signs and a scale
struct IQ2_XXS : Coded<GGML_TYPE_IQ2_XXS, 66, 2, offsetof(Codebooks, iq2_xs)> {
    QN_DECODE {
        const Words<2> words(chunk + 2 + 8 * (2 * quarter + half));
        Group group{{}, {odd_eighths(load_half(chunk), words(1) >> 28)}, {}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            set_iq2(group, i, books->iq2_xxs[words(0) >> 8 * i & 255],
                    with_eighth_sign(words(1) >> 7 * i & 127));
        }
        return group;
    }
};

// d; 32 times an index of 9 bits and 7 signs; 16 scales of 4 bits
struct IQ2_XS : Coded<GGML_TYPE_IQ2_XS, 74, 2, offsetof(Codebooks, iq2_s), 16> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const Words<2> words(chunk + 2 + 8 * index);
        const uint32_t scales = chunk[66 + index];
        const float d = load_half(chunk);
        Group group{{}, {odd_eighths(d, scales & 15), odd_eighths(d, scales >> 4)}, {}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t code = words(i / 2) >> i % 2 * 16;
            set_iq2(group, i, books->iq2_xs[code & 511], with_eighth_sign(code >> 9 & 127));
        }
        return group;
    }
};

// d; 32 indices; 256 signs; the indices' upper 2 bits; 16 scales of 4 bits
struct IQ2_S : Coded<GGML_TYPE_IQ2_S, 82, 2, offsetof(Codebooks, iq1), 16> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const uint32_t qs = Words<1>(chunk + 2 + 4 * index)(0),
                       signs = Words<1>(chunk + 34 + 4 * index)(0);
        const uint32_t upper = chunk[66 + index], scales = chunk[74 + index];
        const float d = load_half(chunk);
        Group group{{}, {odd_eighths(d, scales & 15), odd_eighths(d, scales >> 4)}, {}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t entry = (qs >> 8 * i & 255) | (upper << (8 - 2 * i) & 0x300);
            set_iq2(group, i, books->iq2_s[entry], signs >> 8 * i & 255);
        }
        return group;
    }
};

// d; 32 indices; for each group, the indices' upper 3 bits, a scale of 3 and the shift's sign
struct IQ1_S : Coded<GGML_TYPE_IQ1_S, 50, 2, sizeof(Codebooks)> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const uint32_t qs = Words<1>(chunk + 2 + 4 * index)(0);
        const uint32_t upper = at<uint16_t>(chunk + 34 + 2 * index);
        Group group{{}, {odd_eighths(load_half(chunk), upper >> 12 & 7)}, {}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t entry = (qs >> 8 * i & 255) | (upper >> 3 * i & 7) << 8;
            set_iq1(group, i, books->iq1[entry], upper >> 15);
        }
        return group;
    }
};

// 32 indices; for each, its upper 3 bits and the shift's sign; four times 4 scales of 3 bits and a
// nibble of d
struct IQ1_M : Coded<GGML_TYPE_IQ1_M, 56, 8, sizeof(Codebooks), 16> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const uint32_t qs = at<uint32_t>(chunk + 4 * index);
        const uint32_t upper = at<uint16_t>(chunk + 32 + 2 * index);
        const uint2 last = at<uint2>(chunk + 48);
        const uint32_t nibbles = (last.x >> 12 & 0x000f000f) | (last.y >> 4 & 0x0f000f00);
        const float d = unpack_f16(nibbles | nibbles >> 12).x;
        const uint32_t scales = (quarter < 2 ? last.x : last.y) >> (quarter % 2 * 16 + 6 * half);
        Group group{{}, {odd_eighths(d, scales & 7), odd_eighths(d, scales >> 3 & 7)}, {}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t entry = (qs >> 8 * i & 255) | (upper >> 4 * i & 7) << 8;
            set_iq1(group, i, books->iq1[entry], upper >> 4 * i & 8);
        }
        return group;
    }
};

}  // namespace qn::cuda::format
