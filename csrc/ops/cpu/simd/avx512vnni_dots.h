// The products of ints.h, for AVX-512 with VNNI.
#pragma once

#include "ops/cpu/simd/avx512_ints.h"

namespace qn::cpu::avx512 {

inline constexpr bool kSignedWeights = false, kShortSums = false;

QN_INLINE Ints widen(Ints sums) { return sums; }
QN_INLINE Ints dot(Ints sums, Ints w, Ints x) { return {_mm512_dpbusd_epi32(sums.v, w.v, x.v)}; }
template <int kCount>
QN_INLINE void dot_short(Ints (&sums)[kCount], const Ints (&w)[kCount], Quad x, int i) {
    for (int s = 0; s < kCount; ++s) sums[s] = dot(sums[s], w[s], broadcast(x, i));
}

// Converting and then fusing takes two operations; a 32-bit multiplication and addition take three.
using Total = Floats;
QN_INLINE Total no_total() { return zero(); }
QN_INLINE Floats to_floats(Total total) { return total; }
QN_INLINE Ints to_multiplier(Ints scale) { return as_ints(to_floats(scale)); }
QN_INLINE Total add_scaled(Total total, Ints sums, Ints multiplier) {
    return fma(to_floats(sums), as_floats(multiplier), total);
}

}  // namespace qn::cpu::avx512
