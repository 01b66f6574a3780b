// AVX-512 F, BW, DQ and VL. See simd.h.
#pragma once

#include <immintrin.h>

namespace qn::cpu::QN_ISA {

inline constexpr int kLanes = 16, kRegisters = 32;

struct Floats {
    __m512 v;
};

QN_INLINE Floats splat(float x) { return {_mm512_set1_ps(x)}; }
QN_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
QN_INLINE Floats load_f16(const void* from) {
    return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)))};
}
QN_INLINE Floats splat_f16(const void* from) {
    int16_t half;
    std::memcpy(&half, from, sizeof half);
    return {_mm512_cvtph_ps(_mm256_set1_epi16(half))};
}
QN_INLINE Floats load_bf16(const void* from) {
    const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i*>(from));
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16))};
}
QN_INLINE Floats load_i8(const void* from) {
    const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i*>(from));
    return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes))};
}
QN_INLINE void store(float* to, Floats x) { _mm512_storeu_ps(to, x.v); }
QN_INLINE void store_f16(void* to, Floats x) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}

QN_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
QN_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.v, b.v)}; }
QN_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
QN_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
QN_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
QN_INLINE Floats fnma(Floats a, Floats b, Floats c) { return {_mm512_fnmadd_ps(a.v, b.v, c.v)}; }
QN_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }
QN_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }

QN_INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x.v); }
QN_INLINE float max_of(Floats x) { return _mm512_reduce_max_ps(x.v); }

QN_INLINE Floats nearest(Floats x) {
    return {_mm512_roundscale_ps(x.v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
}
QN_INLINE Floats power_of_two(Floats n) {
    const __m512i biased = _mm512_add_epi32(_mm512_cvtps_epi32(n.v), _mm512_set1_epi32(127));
    return {_mm512_castsi512_ps(_mm512_slli_epi32(biased, 23))};
}

QN_INLINE void transpose(Floats (&x)[kLanes]) {
    __m512 pairs[16], quads[16], halves[16];
    QN_UNROLL
    for (int i = 0; i < 16; i += 2) {
        pairs[i] = _mm512_unpacklo_ps(x[i].v, x[i + 1].v);
        pairs[i + 1] = _mm512_unpackhi_ps(x[i].v, x[i + 1].v);
    }
    QN_UNROLL
    for (int i = 0; i < 16; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm512_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = _mm512_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    QN_UNROLL
    for (int i = 0; i < 8; ++i) {
        const int at = i / 4 * 8 + i % 4;
        halves[at] = _mm512_shuffle_f32x4(quads[at], quads[at + 4], 0x88);
        halves[at + 4] = _mm512_shuffle_f32x4(quads[at], quads[at + 4], 0xdd);
    }
    QN_UNROLL
    for (int i = 0; i < 8; ++i) {
        x[i].v = _mm512_shuffle_f32x4(halves[i], halves[i + 8], 0x88);
        x[i + 8].v = _mm512_shuffle_f32x4(halves[i], halves[i + 8], 0xdd);
    }
}

}  // namespace qn::cpu::QN_ISA
