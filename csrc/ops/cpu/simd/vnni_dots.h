// The products of ints.h, for VNNI in either width.
#pragma once

#ifdef QN_ISA_AVX512
#include "ops/cpu/simd/avx512_ints.h"
#else
#include "ops/cpu/simd/avx2_ints.h"
#endif

namespace qn::cpu::QN_ISA {

inline constexpr bool kSignedWeights = false, kShortSums = false;

QN_INLINE Ints widen(Ints sums) { return sums; }
#ifdef QN_ISA_AVX512
QN_INLINE Ints dot(Ints sums, Ints w, Ints x) { return {_mm512_dpbusd_epi32(sums.v, w.v, x.v)}; }
#else
QN_INLINE Ints dot(Ints sums, Ints w, Ints x) {
    return {_mm256_dpbusd_avx_epi32(sums.v, w.v, x.v)};
}
#endif

template <int kCount>
QN_INLINE void dot_short(Ints (&sums)[kCount], const Ints (&w)[kCount], Quad x, int i) {
#if defined(QN_ISA_AVX512) && defined(__GNUC__)
    if constexpr (kCount == 1) {
        // GCC would spend an instruction of its own on the broadcast.
        __m512i sum = sums[0].v;
        __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0"
                         : "+v"(sum)
                         : "v"(w[0].v), "m"(*reinterpret_cast<const int8_t (*)[4]>(x + 4 * i)));
        sums[0].v = sum;
        return;
    }
#endif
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

}  // namespace qn::cpu::QN_ISA
