// The operands of a prompt's attention, in 32-bit words that travel as the lanes of Floats.
//
// x86 multiplies pairs of 16-bit integers at up to twice the rate of floats, and a row scaled to
// fill them is about as precise as the F16 cache that it came from. There a word holds two elements
// and sums are 32-bit integers. Elsewhere a word is one float.
#pragma once

#include "ops/cpu/simd.h"

namespace qn::cpu::QN_ISA {

#if defined(QN_ISA_ANY_AVX512)

struct Words {
    static constexpr int kElements = 2;

    static QN_INLINE Floats pack(const Floats (&x)[2]) {
        const __m512i high = _mm512_slli_epi32(_mm512_cvtps_epi32(x[1].v), 16);
        const __m512i both = _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_cvtps_epi32(x[0].v), high);
        return {_mm512_castsi512_ps(both)};
    }
    static QN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef QN_ISA_AVX512
        const __m512i total = _mm512_dpwssd_epi32(bits(sum), bits(a), bits(b));
#else
        const __m512i total = _mm512_add_epi32(bits(sum), _mm512_madd_epi16(bits(a), bits(b)));
#endif
        return in_register({_mm512_castsi512_ps(total)});
    }
    static QN_INLINE Floats value(Floats sum) { return {_mm512_cvtepi32_ps(bits(sum))}; }
    static QN_INLINE __m512i bits(Floats x) { return _mm512_castps_si512(x.v); }
};

#elif defined(QN_ISA_AVX2)

struct Words {
    static constexpr int kElements = 2;

    static QN_INLINE Floats pack(const Floats (&x)[2]) {
        const __m256i high = _mm256_slli_epi32(_mm256_cvtps_epi32(x[1].v), 16);
        return {_mm256_castsi256_ps(_mm256_blend_epi16(_mm256_cvtps_epi32(x[0].v), high, 0xaa))};
    }
    static QN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
        const __m256i products = _mm256_madd_epi16(bits(a), bits(b));
        return in_register({_mm256_castsi256_ps(_mm256_add_epi32(bits(sum), products))});
    }
    static QN_INLINE Floats value(Floats sum) { return {_mm256_cvtepi32_ps(bits(sum))}; }
    static QN_INLINE __m256i bits(Floats x) { return _mm256_castps_si256(x.v); }
};

#else

struct Words {
    static constexpr int kElements = 1;

    static QN_INLINE Floats pack(const Floats (&x)[1]) { return x[0]; }
    static QN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
    static QN_INLINE Floats value(Floats sum) { return sum; }
};

#endif

}  // namespace qn::cpu::QN_ISA
