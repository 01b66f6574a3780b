// The products of ints.h, for AVX2.
#pragma once

#include "ops/cpu/simd/avx2_ints.h"

namespace qn::cpu::avx2 {

inline constexpr bool kSignedWeights = false, kShortSums = true;

// Stops the compiler from turning a chain of additions into a tree, whose leaves it would spill.
QN_INLINE Ints in_order(__m256i x) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__ volatile("" : "+x"(x));
#endif
    return {x};
}

QN_INLINE Ints widen(Ints sums) { return {_mm256_madd_epi16(sums.v, _mm256_set1_epi16(1))}; }
QN_INLINE Ints dot(Ints sums, Ints w, Ints x) {
    return {_mm256_add_epi32(sums.v, widen({_mm256_maddubs_epi16(w.v, x.v)}).v)};
}

// Zen's pipes are fullest when the multiplications come together, and then the additions.
template <int kCount>
QN_INLINE void dot_short(Ints (&sums)[kCount], const Ints (&w)[kCount], Quad x, int i) {
    Ints products[kCount];
    for (int s = 0; s < kCount; ++s) {
        products[s] = in_order(_mm256_maddubs_epi16(w[s].v, broadcast(x, i).v));
    }
    for (int s = 0; s < kCount; ++s) sums[s] = in_order(_mm256_add_epi16(sums[s].v, products[s].v));
}

using Total = Ints;
QN_INLINE Total no_total() { return splat_ints(0); }
QN_INLINE Ints to_multiplier(Ints scale) { return reorder(scale, 0x01000100); }
QN_INLINE Total add_scaled(Total total, Ints sums, Ints multiplier) {
    return in_order(_mm256_add_epi32(total.v, _mm256_madd_epi16(sums.v, multiplier.v)));
}

}  // namespace qn::cpu::avx2
