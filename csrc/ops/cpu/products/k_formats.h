// The K formats: blocks of 256 weights with quantised group scales. See IntegerUnpacker.
#pragma once

#include "ops/cpu/products/panel.h"

namespace qn::cpu::QN_ISA {

// Most of these formats spread 32 bytes over several groups, so values in order need both halves
// of those at once. One half after the other takes fewer registers, and is allowed with short sums:
// there their runs are 16 long, and add up exactly in any order.
inline constexpr int kHalves = kShortSums ? 1 : 2;

struct Halves {
    Columns at[kHalves];
};

QN_INLINE Halves load_halves(Blocks blocks, int byte) {
    Halves halves;
    QN_UNROLL
    for (int h = 0; h < kHalves; ++h) halves.at[h] = blocks[byte + 16 * h];
    return halves;
}

// Q2_K's and Q3_K's 64 bytes: each 32 hold 128 weights. low_bits(first, columns) gets 16 of them.
template <class Function>
QN_INLINE void unpack_bit_pairs(Blocks blocks, int at, int half, Function low_bits) {
    QN_UNROLL
    for (int j = 0; j < 2; ++j) {
        const Halves c = load_halves(blocks, at + 32 * j + half);
        QN_UNROLL
        for (int k = 0; k < 4 * kHalves; ++k) {
            const int i = k / kHalves, h = k % kHalves;
            low_bits(128 * j + 32 * i + 16 * h + half, bits(c.at[h], 2 * i, 2));
        }
    }
}

// 16 scales and mins of four bits, 64 bytes of values, f16 scale, f16 scale of the mins.
struct Q2_K {
    static constexpr int kBlock = 256, kBytes = 84, kGroup = 16, kLargest = 3, kZero = 0;
    static constexpr bool kHasMins = true;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        const Ints halves = blocks[68].at[3];
        const Floats min_scale = halves_to_floats(halves >> 16);
        const Columns packed = blocks[0], scales = bits(packed, 0, 4), mins = bits(packed, 4, 4);
        out.scale(halves_to_floats(halves));
        QN_UNROLL
        for (int g = 0; g < 16; ++g) {
            out.group_scale(g, byte_of(scales.at[g / 4], g % 4));
            out.min(g, min_scale * to_floats(byte_of(mins.at[g / 4], g % 4)));
        }
        QN_UNROLL
        for (int half = 0; half < 32; half += 16 * kHalves) {
            unpack_bit_pairs(blocks, 16, half,
                             [&](int first, Columns c) QN_INLINE_LAMBDA { out.values(first, c); });
        }
    }
};

// 32 bytes of high bits, 64 of low bits, 16 scales of six bits, f16 scale.
struct Q3_K {
    static constexpr int kBlock = 256, kBytes = 110, kGroup = 16, kLargest = 7, kZero = 4;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        out.scale(halves_to_floats(blocks[94].at[3] >> 16));
        const Columns packed = blocks[92];
        QN_UNROLL
        for (int g = 0; g < 16; ++g) {
            const Ints four =
                bits(packed.at[1 + g / 4 % 2], g / 8 * 4, 4) | bits(packed.at[3], g / 4 * 2, 2, 4);
            out.group_scale(g, byte_of(four, g % 4) - splat_ints(32));
        }
        QN_UNROLL
        for (int half = 0; half < 32; half += 16 * kHalves) {
            const Halves high = load_halves(blocks, half);
            unpack_bit_pairs(blocks, 32, half, [&](int first, Columns low) QN_INLINE_LAMBDA {
                out.values(first, low | bits(high.at[first / 16 % kHalves], first / 32, 1, 2));
            });
        }
    }
};

// Q4_K's and Q5_K's first 16 bytes: f16 scale, f16 scale of the mins, 8 scales and mins of six
// bits.
template <class Out>
QN_INLINE void unpack_scales_and_mins(Blocks blocks, Out& out) {
    const auto [halves, a, b, c] = blocks[0].at;
    const Floats min_scale = halves_to_floats(halves >> 16);
    const Ints scales[2] = {bits(a, 0, 6), bits(c, 0, 4) | bits(a, 6, 2, 4)};
    const Ints mins[2] = {bits(b, 0, 6), bits(c, 4, 4) | bits(b, 6, 2, 4)};
    out.scale(halves_to_floats(halves));
    QN_UNROLL
    for (int g = 0; g < 8; ++g) {
        out.group_scale(g, byte_of(scales[g / 4], g % 4));
        out.min(g, min_scale * to_floats(byte_of(mins[g / 4], g % 4)));
    }
}

// Scales, then 128 bytes: each 32 hold 64 weights.
struct Q4_K {
    static constexpr int kBlock = 256, kBytes = 144, kGroup = 32, kLargest = 15, kZero = 0;
    static constexpr bool kHasMins = true;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        unpack_scales_and_mins(blocks, out);
        QN_UNROLL
        for (int j = 0; j < 4; ++j) {
            const Columns c[2] = {blocks[16 + 32 * j], blocks[32 + 32 * j]};
            QN_UNROLL
            for (int i = 0; i < 4; ++i) out.values(64 * j + 16 * i, bits(c[i % 2], i / 2 * 4, 4));
        }
    }
};

// Scales, 32 bytes of high bits, then low bits as in Q4_K.
struct Q5_K {
    static constexpr int kBlock = 256, kBytes = 176, kGroup = 32, kLargest = 31, kZero = 0;
    static constexpr bool kHasMins = true;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        unpack_scales_and_mins(blocks, out);
        QN_UNROLL
        for (int half = 0; half < 32; half += 16 * kHalves) {
            const Halves high = load_halves(blocks, 16 + half);
            QN_UNROLL
            for (int j = 0; j < 4; ++j) {
                const Halves low = load_halves(blocks, 48 + 32 * j + half);
                QN_UNROLL
                for (int k = 0; k < 2 * kHalves; ++k) {
                    const int i = k / kHalves, h = k % kHalves;
                    out.values(64 * j + 32 * i + 16 * h + half,
                               bits(low.at[h], 4 * i, 4) | bits(high.at[h], 2 * j + i, 1, 4));
                }
            }
        }
    }
};

// 128 bytes of low bits, 64 of high bits, 16 signed scales, f16 scale.
struct Q6_K {
    static constexpr int kBlock = 256, kBytes = 210, kGroup = 16, kLargest = 63, kZero = 32;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        out.scale(halves_to_floats(blocks[194].at[3] >> 16));
        const Columns scales = blocks[192];
        QN_UNROLL
        for (int g = 0; g < 16; ++g) {
            out.group_scale(g, shift_signed(scales.at[g / 4] << (24 - g % 4 * 8), 24));
        }
        QN_UNROLL
        for (int part = 0; part < 4; part += kHalves) {
            const int j = part / 2, half = part % 2 * 16;
            const Halves high = load_halves(blocks, 128 + 32 * j + half);
            Halves low[2];
            QN_UNROLL
            for (int k = 0; k < 4 * kHalves; ++k) {
                // Quarters 0 and 2 share their bytes, as do 1 and 3.
                const int i = kHalves == 1 ? k % 2 * 2 + k / 2 : k / 2, h = k % kHalves;
                if (i < 2 && h == 0) low[i] = load_halves(blocks, 64 * j + 32 * i + half);
                out.values(128 * j + 32 * i + 16 * h + half,
                           bits(low[i % 2].at[h], i / 2 * 4, 4) | bits(high.at[h], 2 * i, 2, 4));
            }
        }
    }
};

}  // namespace qn::cpu::QN_ISA
