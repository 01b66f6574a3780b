// The products of ints.h, for AVX-512 without VNNI: those of AVX2, twice as wide.
#pragma once

#include "ops/cpu/simd/avx512_ints.h"

namespace qn::cpu::avx512bw {

inline constexpr bool kSignedWeights = false, kShortSums = true;

// Stops the compiler from turning a chain of additions into a tree, whose leaves it would spill.
QN_INLINE Ints in_order(__m512i x) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__("" : "+v"(x));
#endif
    return {x};
}

QN_INLINE Ints widen(Ints sums) { return {_mm512_madd_epi16(sums.v, _mm512_set1_epi16(1))}; }
QN_INLINE Ints dot(Ints sums, Ints w, Ints x) {
    return {_mm512_add_epi32(sums.v, widen({_mm512_maddubs_epi16(w.v, x.v)}).v)};
}

template <int kCount>
QN_INLINE void dot_short(Ints (&sums)[kCount], const Ints (&w)[kCount], Quad x, int i) {
    for (int s = 0; s < kCount; ++s)
        sums[s] =
            in_order(_mm512_add_epi16(sums[s].v, _mm512_maddubs_epi16(w[s].v, broadcast(x, i).v)));
}

using Total = Ints;
QN_INLINE Total no_total() { return splat_ints(0); }
QN_INLINE Ints to_multiplier(Ints scale) { return reorder(scale, 0x01000100); }
QN_INLINE Total add_scaled(Total total, Ints sums, Ints multiplier) {
    return in_order(_mm512_add_epi32(total.v, _mm512_madd_epi16(sums.v, multiplier.v)));
}

}  // namespace qn::cpu::avx512bw
