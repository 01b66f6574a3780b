// Linear formats with a scale for each 32 weights. See IntegerUnpacker.
#pragma once

#include "ops/cpu/products/panel.h"

namespace qn::cpu::QN_ISA {

// f16 scale, then 16 bytes: the first 16 weights are their low halves.
struct Q4_0 {
    static constexpr int kBlock = 32, kBytes = 18, kGroup = 32, kLargest = 15, kZero = 8;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        out.scale(halves_to_floats(blocks[0].at[0]));
        const Columns c = blocks[2];
        out.values(0, bits(c, 0, 4));
        out.values(16, bits(c, 4, 4));
    }
};

// A zero point in the middle lets 32 products add up in 16 bits, so a format with a minimum gets
// one, and its minimum makes up for it.
template <int kZero, class Out>
QN_INLINE void unpack_scale_and_min(Ints halves, Out& out) {
    const Floats scale = halves_to_floats(halves);
    out.scale(scale);
    out.min(0, fnma(scale, splat(kZero), zero() - halves_to_floats(halves >> 16)));
}

// f16 scale, f16 minimum, then as Q4_0.
struct Q4_1 {
    static constexpr int kBlock = 32, kBytes = 20, kGroup = 32, kLargest = 15, kZero = 8;
    static constexpr bool kHasMins = true;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        unpack_scale_and_min<kZero>(blocks[0].at[0], out);
        const Columns c = blocks[4];
        out.values(0, bits(c, 0, 4));
        out.values(16, bits(c, 4, 4));
    }
};

// Four low bits as in Q4_0, and the i-th weight's fifth in bit i of `high`.
template <class Out>
QN_INLINE void unpack_five_bits(const Columns& low, Ints high, Out& out) {
    static constexpr uint8_t kFifth[16] = {0, 16, 16, 0, 16, 0, 0, 0, 16};
    const Ints fifth = load_table(kFifth), nibbles[2] = {high, high >> 4};
    QN_UNROLL
    for (int half = 0; half < 2; ++half) {
        Columns c = bits(low, 4 * half, 4);
        QN_UNROLL
        for (int j = 0; j < 4; ++j) {
            const Ints own = spread_byte(nibbles[j % 2], 2 * half + j / 2) & splat_ints(0x08040201);
            c.at[j] = c.at[j] | look_up(fifth, own);
        }
        out.values(16 * half, c);
    }
}

// f16 scale, 32 high bits, low bits.
struct Q5_0 {
    static constexpr int kBlock = 32, kBytes = 22, kGroup = 32, kLargest = 31, kZero = 16;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        const Columns head = blocks[0];
        out.scale(halves_to_floats(head.at[0]));
        unpack_five_bits(blocks[6], head.at[0] >> 16 | head.at[1] << 16, out);
    }
};

// f16 scale, f16 minimum, 32 high bits, low bits.
struct Q5_1 {
    static constexpr int kBlock = 32, kBytes = 24, kGroup = 32, kLargest = 31, kZero = 16;
    static constexpr bool kHasMins = true;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        const Columns head = blocks[0];
        unpack_scale_and_min<kZero>(head.at[0], out);
        unpack_five_bits(blocks[8], head.at[1], out);
    }
};

// f16 scale, 32 signed bytes.
struct Q8_0 {
    static constexpr int kBlock = 32, kBytes = 34, kGroup = 32, kLargest = 255, kZero = 128;
    static constexpr bool kHasMins = false;

    template <class Out>
    static QN_INLINE void unpack(Blocks blocks, const Codebooks&, Out& out) {
        const auto add_zero = [](Ints x) { return x ^ bytes(0x80); };
        out.scale(halves_to_floats(blocks[0].at[0]));
        out.values(0, blocks[2].map(add_zero));
        out.values(16, blocks[18].map(add_zero));
    }
};

}  // namespace qn::cpu::QN_ISA
