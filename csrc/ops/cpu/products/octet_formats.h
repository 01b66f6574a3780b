// The formats of one and two bits, in which an index stands for eight weights. See IntegerUnpacker.
#pragma once

#include "ops/cpu/products/codebook_formats.h"

namespace qn::cpu::QN_ISA {

// 32 weights from four entries of a grid. signs(i) has bit 3 of a nibble set where that weight of
// the i-th entry has its sign bit set. For the indices, see unpack_grid.
template <int kPerLane, int kEntries, class Signs, class Out>
QN_INLINE void unpack_octets(const Grid<kEntries, 8>& grid, const Ints* indices, Signs signs,
                             int first, Out& out) {
    const Ints levels = load_table(grid.levels);
    Ints entries[4];
    QN_UNROLL
    for (int half = 0; half < 2; ++half) {
        Columns c;
        QN_UNROLL
        for (int j = 0; j < 2; ++j) {
            const int i = 2 * half + j;
            if (i % kPerLane == 0) gather<kPerLane>(grid, indices[i / kPerLane], entries + i);
            const Ints codes = entries[i] | (signs(i) & bytes(0x88));
            c.at[2 * j] = look_up(levels, bits(codes, 0, 4));
            c.at[2 * j + 1] = look_up(levels, bits(codes, 4, 4));
        }
        out.values(first + 16 * half, c);
    }
}

// The eight signs in each lane's i-th byte, as unpack_octets takes them. Each nibble keeps its own
// bit, which an addition then carries to the top.
QN_INLINE Ints spread_signs(Ints signs, int i) {
    return (spread_byte(signs, i) & splat_ints(0x88442211)) - splat_ints(-0x00446677);
}

// Bit `bit` of each lane as the sign of all eight.
QN_INLINE Ints shared_sign(Ints x, int bit) { return shift_signed(x << (31 - bit), 31); }

// The i-th two of a lane's four index bytes, one in each half.
QN_INLINE Ints index_pair(Ints four, int i) { return reorder(four, i ? 0x80038002 : 0x80018000); }

// The scale that `count` bits from bit `from` on stand for.
QN_INLINE Ints odd_scale(Ints x, int from, int count) {
    return (x >> from & splat_ints((1u << count) - 1)) << 1 | splat_ints(1);
}

// The four-byte words of a strip's rows, from byte `first` on.
template <int kCount>
QN_INLINE void load_words(Blocks blocks, int first, Ints (&words)[kCount]) {
    QN_UNROLL
    for (int i = 0; i < kCount; i += 4) {
        const Columns c = blocks[first + 4 * i];
        for (int j = 0; j < 4; ++j) words[i + j] = c.at[j];
    }
}

// The levels are whole numbers, so each format's scale is an eighth of what it stores.
template <int kBlockBytes, int kGroupWidth, int kZeroPoint>
struct OctetFormat {
    static constexpr int kBlock = 256, kBytes = kBlockBytes, kGroup = kGroupWidth;
    static constexpr int kZero = kZeroPoint, kLargest = 2 * kZero;
    static constexpr bool kHasMins = false;

    static QN_INLINE Floats scale(Ints halves) { return halves_to_floats(halves) * splat(0.125f); }
};

// f16 scale, then for each group 4 indices, 4 times 7 sign bits and a scale of four bits.
struct IQ2_XXS : OctetFormat<66, 32, Codebooks::kIq2Zero> {
    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(scale(blocks[0].at[0]));
        Ints words[16];
        load_words(blocks, 2, words);
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            const Ints tail = words[2 * g + 1], signs = with_parity(sevens_to_bytes(tail));
            out.group_scale(g, tail >> 27 | splat_ints(1));
            const auto sign = [=](int i) { return spread_signs(signs, i); };
            unpack_octets<4>(codebooks.iq2_xxs, words + 2 * g, sign, 32 * g, out);
        }
    }
};

// f16 scale, 32 indices of nine bits with 7 sign bits above each, 16 scales of four bits.
struct IQ2_XS : OctetFormat<74, 16, Codebooks::kIq2Zero> {
    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(scale(blocks[0].at[0]));
        Ints words[16], indices[16];
        load_words(blocks, 2, words);
        for (int i = 0; i < 16; ++i) indices[i] = words[i] & splat_ints(0x01ff01ff);
        const Columns tail = blocks[58];
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            for (unsigned i = 0; i < 2; ++i)
                out.group_scale(2 * g + i, odd_scale(tail.at[2 + g / 4], g % 4 * 8 + 4 * i, 4));
            // The entries' signs are in bytes 0, 2, 1 and 3.
            const Ints signs = with_parity((words[2 * g] >> 9 & splat_ints(0x007f007f)) |
                                           (words[2 * g + 1] >> 1 & splat_ints(0x7f007f00)));
            const auto sign = [=](int i) { return spread_signs(signs, i % 2 * 2 + i / 2); };
            unpack_octets<2>(codebooks.iq2_xs, indices + 2 * g, sign, 32 * g, out);
        }
    }
};

// f16 scale, 32 indices, 256 sign bits, the indices' two high bits, 16 scales of four bits.
struct IQ2_S : OctetFormat<82, 16, Codebooks::kIq2Zero> {
    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(scale(blocks[0].at[0]));
        Ints words[16], indices[16];
        load_words(blocks, 2, words);
        const Columns tail = blocks[66];
        QN_UNROLL
        for (int i = 0; i < 16; ++i) {
            const Ints high = byte_of(tail.at[i / 8], i / 2 % 4);
            indices[i] = index_pair(words[i / 2], i % 2) |
                         ((high | high << 14) << (8 - i % 2 * 4) & splat_ints(0x03000300));
        }
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            for (unsigned i = 0; i < 2; ++i)
                out.group_scale(2 * g + i, odd_scale(tail.at[2 + g / 4], g % 4 * 8 + 4 * i, 4));
            const auto sign = [signs = words[8 + g]](int i) { return spread_signs(signs, i); };
            unpack_octets<2>(codebooks.iq2_s, indices + 2 * g, sign, 32 * g, out);
        }
    }
};

// f16 scale, 32 indices, then for each group their three high bits, a scale of three bits, and the
// sign of an eighth that is added to every weight.
struct IQ1_S : OctetFormat<50, 32, Codebooks::kIq1Zero> {
    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(scale(blocks[0].at[0]));
        Ints words[12], indices[16], tails[8];
        load_words(blocks, 2, words);
        QN_UNROLL
        for (int i = 0; i < 16; ++i) {
            tails[i / 2] = words[8 + i / 4] >> i / 2 % 2 * 16;
            const Ints high = tails[i / 2] & splat_ints(0x0fff);
            indices[i] = index_pair(words[i / 2], i % 2) |
                         ((high | high << 13) << (8 - i % 2 * 6) & splat_ints(0x07000700));
        }
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            out.group_scale(g, odd_scale(tails[g], 12, 3));
            const auto sign = [all = shared_sign(tails[g], 15)](int) { return all; };
            unpack_octets<2>(codebooks.iq1, indices + 2 * g, sign, 32 * g, out);
        }
    }
};

// 32 indices; for each its three high bits and the sign of its eighth; then 4 times: 4 scales of
// three bits and a quarter of the f16 scale.
struct IQ1_M : OctetFormat<56, 16, Codebooks::kIq1Zero> {
    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        const Columns tail = blocks[40];
        const Ints quarters = (tail.at[2] >> 12 & splat_ints(0x000f000f)) |
                              (tail.at[3] >> 4 & splat_ints(0x0f000f00));
        out.scale(scale(quarters | quarters >> 12));
        Ints words[12], indices[16];
        load_words(blocks, 0, words);
        QN_UNROLL
        for (int i = 0; i < 16; ++i) {
            const Ints high = byte_of(words[8 + i / 4], i % 4);
            indices[i] = index_pair(words[i / 2], i % 2) |
                         ((high << 8 | high << 20) & splat_ints(0x07000700));
        }
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            const Ints scales = tail.at[2 + g / 4] >> (g / 2 % 2 * 16 + g % 2 * 6);
            for (unsigned i = 0; i < 2; ++i)
                out.group_scale(2 * g + i, odd_scale(scales, 3 * i, 3));
            const Ints nibbles = words[8 + g / 2] >> g % 2 * 16;
            const auto sign = [=](int i) { return shared_sign(nibbles, 4 * i + 3); };
            unpack_octets<2>(codebooks.iq1, indices + 2 * g, sign, 32 * g, out);
        }
    }
};

}  // namespace qn::cpu::QN_ISA
