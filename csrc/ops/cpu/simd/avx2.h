// AVX2 with FMA and F16C. See simd.h.
#pragma once

#include <immintrin.h>

namespace qn::cpu::QN_ISA {

inline constexpr int kLanes = 8, kRegisters = 16;

struct Floats {
    __m256 v;
};

QN_INLINE Floats splat(float x) { return {_mm256_set1_ps(x)}; }
QN_INLINE Floats load(const float* from) { return {_mm256_loadu_ps(from)}; }
QN_INLINE Floats load_f16(const void* from) {
    return {_mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)))};
}
QN_INLINE Floats splat_f16(const void* from) {
    int16_t half;
    std::memcpy(&half, from, sizeof half);
    return {_mm256_cvtph_ps(_mm_set1_epi16(half))};
}
QN_INLINE Floats load_bf16(const void* from) {
    const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)));
    return {_mm256_castsi256_ps(_mm256_slli_epi32(wide, 16))};
}
QN_INLINE Floats load_i8(const void* from) {
    const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(from));
    return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes))};
}
QN_INLINE void store(float* to, Floats x) { _mm256_storeu_ps(to, x.v); }
QN_INLINE void store_f16(void* to, Floats x) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}

QN_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.v, b.v)}; }
QN_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.v, b.v)}; }
QN_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.v, b.v)}; }
QN_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.v, b.v)}; }
QN_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
QN_INLINE Floats fnma(Floats a, Floats b, Floats c) { return {_mm256_fnmadd_ps(a.v, b.v, c.v)}; }
QN_INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.v, b.v)}; }
QN_INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.v, b.v)}; }

QN_INLINE float sum_of(Floats x) {
    __m128 r = _mm_add_ps(_mm256_castps256_ps128(x.v), _mm256_extractf128_ps(x.v, 1));
    r = _mm_add_ps(r, _mm_movehl_ps(r, r));
    return _mm_cvtss_f32(_mm_add_ss(r, _mm_movehdup_ps(r)));
}
QN_INLINE float max_of(Floats x) {
    __m128 r = _mm_max_ps(_mm256_castps256_ps128(x.v), _mm256_extractf128_ps(x.v, 1));
    r = _mm_max_ps(r, _mm_movehl_ps(r, r));
    return _mm_cvtss_f32(_mm_max_ss(r, _mm_movehdup_ps(r)));
}

QN_INLINE Floats nearest(Floats x) {
    return {_mm256_round_ps(x.v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
}
QN_INLINE Floats power_of_two(Floats n) {
    const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(n.v), _mm256_set1_epi32(127));
    return {_mm256_castsi256_ps(_mm256_slli_epi32(biased, 23))};
}

QN_INLINE void transpose(Floats (&x)[kLanes]) {
    __m256 pairs[8], quads[8];
    QN_UNROLL
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(x[i].v, x[i + 1].v);
        pairs[i + 1] = _mm256_unpackhi_ps(x[i].v, x[i + 1].v);
    }
    QN_UNROLL
    for (int i = 0; i < 8; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    QN_UNROLL
    for (int i = 0; i < 4; ++i) {
        x[i].v = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        x[i + 4].v = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

}  // namespace qn::cpu::QN_ISA
