// Integer vectors of the instruction set that this source is being compiled for (see isa.h).
//
// A vector has kLanes lanes of four bytes. Each simd/*_ints.h defines the same primitives:
//   Ints, splat_ints, load_ints, store, & | ^ - << >>, shift_signed      on 32-bit lanes
//   load_columns      16 bytes of each of kLanes rows, as four vectors with a lane for each row
//   as_floats, as_ints, to_floats, halves_to_floats      the last converts each lane's low half
//   store_rounded      16 floats as signed bytes
//   reorder(x, order)      each lane's bytes, as order's bytes number them; 0x80 gives a zero
//   look_up(table, x)      each byte, below 16, in a table from load_table
//   gather<n>(grid, x, entries)      for each of the 2 or 4 indices in a lane, its entry
//   distance      of bytes below 128
//   dot(sum, w, x)      sum + the dot product of each lane's bytes
//   dot_short(sums, w, quad, i)      the same on short sums, x being the quad's i-th four bytes
//   widen      a short sum as a 32-bit one, which without kShortSums it already is
//   Total, no_total, to_multiplier, add_scaled, to_floats      a sum of short sums times integers
// and says what its products can do:
//   kSignedWeights      w's bytes are signed; otherwise unsigned. A quad's are always signed.
//   kShortSums      products add up in pairs that saturate at 16 bits, and short sums are two
//                   wrapping 16-bit halves: bytes 0 and 1, and bytes 2 and 3
#pragma once

#include <cstddef>

#include "ops/cpu/grid.h"
#include "ops/cpu/simd.h"

#if defined(QN_ISA_AVX512) || defined(QN_ISA_AVXVNNI)
#include "ops/cpu/simd/vnni_dots.h"
#elif defined(QN_ISA_AVX512BW)
#include "ops/cpu/simd/avx512bw_dots.h"
#elif defined(QN_ISA_AVX2)
#include "ops/cpu/simd/avx2_dots.h"
#elif defined(QN_ISA_NEON)
#include "ops/cpu/simd/neon_ints.h"
#else
#error "Plain C++ has no integer vectors"
#endif

namespace qn::cpu::QN_ISA {

// `mask` in every byte.
QN_INLINE Ints bytes(uint32_t mask) { return splat_ints(mask * 0x01010101u); }

// The i-th byte of each lane: as a number, and in all four bytes.
QN_INLINE Ints byte_of(Ints x, int i) { return reorder(x, 0x80808000 + i); }
QN_INLINE Ints spread_byte(Ints x, int i) { return reorder(x, 0x01010101 * i); }

// The `count` bits of each byte from bit `from` on, moved to bit `to`.
QN_INLINE Ints bits(Ints x, int from, int count, int to = 0) {
    return (from == to  ? x
            : from > to ? x >> (from - to)
                        : x << (to - from)) &
           bytes(((1u << count) - 1) << to);
}

// Sixteen consecutive bytes of kLanes rows.
struct Columns {
    Ints at[4];

    template <class Function>
    QN_INLINE Columns map(Function f) const {
        return {{f(at[0]), f(at[1]), f(at[2]), f(at[3])}};
    }
};

QN_INLINE Columns columns(const void* first_row, size_t stride) {
    Columns c;
    load_columns(static_cast<const char*>(first_row), stride, c.at);
    return c;
}

QN_INLINE Columns bits(const Columns& c, int from, int count, int to = 0) {
    return c.map([=](Ints x) { return bits(x, from, count, to); });
}

QN_INLINE Columns operator|(const Columns& a, const Columns& b) {
    return {{a.at[0] | b.at[0], a.at[1] | b.at[1], a.at[2] | b.at[2], a.at[3] | b.at[3]}};
}

}  // namespace qn::cpu::QN_ISA
