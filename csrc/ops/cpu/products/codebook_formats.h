// Formats whose codes index a codebook. See IntegerUnpacker.
#pragma once

#include "ops/cpu/products/panel.h"

namespace qn::cpu::QN_ISA {

// 32 codes of four bits: the first 16 are the bytes' low halves.
template <class Out>
QN_INLINE void unpack_codes(const Columns& c, const uint8_t* codebook, int first, Out& out) {
    const auto decode = [table = load_table(codebook)](Ints x) { return look_up(table, x); };
    out.values(first, bits(c, 0, 4).map(decode));
    out.values(first + 16, bits(c, 4, 4).map(decode));
}

// The scale's exponent, then codes.
struct MXFP4 {
    static constexpr int kBlock = 32, kBytes = 17, kGroup = 32;
    static constexpr int kZero = Codebooks::kFp4Zero, kLargest = 2 * kZero;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        // The codebook's values are doubled. An exponent of 0 gives 0, in place of 2^-128.
        out.scale(as_floats(byte_of(blocks[0].at[0], 0) << 23) * splat(0.5f));
        unpack_codes(blocks[1], codebooks.fp4, 0, out);
    }
};

// 4 scales in unsigned E4M3, then each group's codes: its first 8 are the bytes' low halves.
struct NVFP4 {
    static constexpr int kBlock = 64, kBytes = 36, kGroup = 16;
    static constexpr int kZero = Codebooks::kFp4Zero, kLargest = 2 * kZero;
    static constexpr bool kHasMins = false;

    // The bits are an f16's, of 256 times less. ggml takes the NaN for zero, and the codebook's
    // values are doubled.
    static QN_INLINE Floats scale(Ints e4m3) {
        const Ints unless_nan = shift_signed(splat_ints(0) - (e4m3 ^ splat_ints(0x7f)), 31);
        return halves_to_floats((e4m3 & unless_nan & splat_ints(0x7f)) << 7) * splat(128);
    }

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        const auto decode = [table = load_table(codebooks.fp4)](Ints x) {
            return look_up(table, x);
        };
        const Ints scales = blocks[0].at[0];
        const Columns codes[2] = {blocks[4], blocks[20]};
        QN_UNROLL
        for (int g = 0; g < 4; ++g) {
            const Ints a = codes[g / 2].at[g % 2 * 2], b = codes[g / 2].at[g % 2 * 2 + 1];
            out.group_scale(g, scale(byte_of(scales, g)));
            out.values(16 * g, bits(Columns{{a, b, a >> 4, b >> 4}}, 0, 4).map(decode));
        }
    }
};

// f16 scale, then codes.
struct IQ4_NL {
    static constexpr int kBlock = 32, kBytes = 18, kGroup = 32;
    static constexpr int kZero = Codebooks::kIq4Zero, kLargest = 255;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(halves_to_floats(blocks[0].at[0]));
        unpack_codes(blocks[2], codebooks.iq4, 0, out);
    }
};

// f16 scale, the two high bits of 8 scales, their four low bits, then codes.
struct IQ4_XS {
    static constexpr int kBlock = 256, kBytes = 136, kGroup = 32;
    static constexpr int kZero = Codebooks::kIq4Zero, kLargest = 255;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        const Columns head = blocks[0];
        out.scale(halves_to_floats(head.at[0]));
        QN_UNROLL
        for (int g = 0; g < 8; ++g) {
            const Ints low = head.at[1] >> 4 * g & splat_ints(0x0f);
            const Ints high = head.at[0] >> (12 + 2 * g) & splat_ints(0x30);
            out.group_scale(g, (low | high) - splat_ints(32));
            unpack_codes(blocks[8 + 16 * g], codebooks.iq4, 32 * g, out);
        }
    }
};

// 32 weights from 8 entries of a grid and 32 sign bits. The indices should have been stored well
// before, as some processors read them back one by one.
template <int kZero, int kPerLane, int kEntries, class Out>
QN_INLINE void unpack_grid(const Grid<kEntries>& grid, const Ints* indices, Ints signs, int first,
                           Out& out) {
    // An entry is kZero + magnitude, so its distance from 2 kZero is kZero - magnitude.
    static constexpr uint8_t kMirrors[16] = {0, 2 * kZero, 2 * kZero, 0,        2 * kZero,
                                             0, 0,         0,         2 * kZero};
    const Ints mirrors = load_table(kMirrors), nibbles[2] = {signs, signs >> 4};
    QN_UNROLL
    for (int half = 0; half < 2; ++half) {
        Columns c;
        QN_UNROLL
        for (int j = 0; j < 4; ++j) {
            const int i = 4 * half + j;
            const Ints negative = spread_byte(nibbles[i % 2], i / 2) & splat_ints(0x08040201);
            if (j % kPerLane == 0) gather<kPerLane>(grid, indices[i / kPerLane], c.at + j);
            c.at[j] = distance(c.at[j], look_up(mirrors, negative));
        }
        out.values(first + 16 * half, c);
    }
}

// A lane's four fields of seven bits, each in a byte.
QN_INLINE Ints sevens_to_bytes(Ints packed) {
    Ints fields = packed & splat_ints(0x7f);
    for (int i = 1; i < 4; ++i) fields = fields | (packed << i & splat_ints(0x7fu << 8 * i));
    return fields;
}

// Adds to each byte's seven signs the eighth, which makes the number of negative ones even.
QN_INLINE Ints with_parity(Ints signs) {
    static constexpr uint8_t kOdd[16] = {0,    0x80, 0x80, 0,    0x80, 0,    0,    0x80,
                                         0x80, 0,    0,    0x80, 0,    0x80, 0x80, 0};
    return signs | look_up(load_table(kOdd), bits(signs ^ signs >> 4, 0, 4));
}

// f16 scale, 64 indices, then for each group 4 times 7 sign bits and a scale of four bits.
struct IQ3_XXS {
    static constexpr int kBlock = 256, kBytes = 98, kGroup = 32;
    static constexpr int kZero = Codebooks::kIq3XxsZero, kLargest = 2 * kZero;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(halves_to_floats(blocks[0].at[0]) * splat(0.5f));
        Ints indices[16];
        for (int i = 0; i < 16; i += 4) {
            const Columns codes = blocks[2 + 4 * i];
            for (int j = 0; j < 4; ++j) indices[i + j] = codes.at[j];
        }
        const Columns tails[2] = {blocks[66], blocks[82]};
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            const Ints tail = tails[g / 4].at[g % 4];
            out.group_scale(g, tail >> 27 | splat_ints(1));
            unpack_grid<kZero, 4>(codebooks.iq3_xxs, indices + 2 * g,
                                  with_parity(sevens_to_bytes(tail)), 32 * g, out);
        }
    }
};

// f16 scale, 64 indices, their ninth bits, 256 sign bits, 8 scales of four bits.
struct IQ3_S {
    static constexpr int kBlock = 256, kBytes = 110, kGroup = 32;
    static constexpr int kZero = Codebooks::kIq3SZero, kLargest = 2 * kZero;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks& codebooks, Out& out) {
        out.scale(halves_to_floats(blocks[0].at[0]));
        const Columns ninths = blocks[66], signs[2] = {blocks[74], blocks[90]};
        Ints indices[32];
        QN_UNROLL
        for (int i = 0; i < 4; ++i) {
            const Columns codes = blocks[2 + 16 * i];
            // Each half of a lane gets 16 ninth bits; the upper one is a bit ahead.
            const Ints low = reorder(ninths.at[i / 2], i % 2 ? 0x80800302 : 0x80800100);
            const Ints both = low | (low >> 1) << 16;
            QN_UNROLL
            for (int j = 0; j < 8; ++j) {
                const Ints high = j < 4 ? both << (8 - 2 * j) : both >> (2 * j - 8);
                indices[8 * i + j] = reorder(codes.at[j / 2], j % 2 ? 0x80038002 : 0x80018000) |
                                     (high & splat_ints(0x01000100));
            }
        }
        const Ints scales = blocks[94].at[3];
        QN_NO_UNROLL
        for (unsigned g = 0; g < 8; ++g) {
            out.group_scale(g, (scales >> 4 * g & splat_ints(0x0f)) << 1 | splat_ints(1));
            unpack_grid<kZero, 2>(codebooks.iq3_s, indices + 4 * g, signs[g / 4].at[g % 4], 32 * g,
                                  out);
        }
    }
};

}  // namespace qn::cpu::QN_ISA
