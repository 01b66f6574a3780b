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
