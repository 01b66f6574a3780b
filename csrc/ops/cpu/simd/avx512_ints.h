// AVX-512, all but the products. See ints.h.
#pragma once

#include "ops/cpu/simd/lane_gather.h"

namespace qn::cpu::QN_ISA {

struct Ints {
    __m512i v;
};

QN_INLINE Ints splat_ints(uint32_t x) { return {_mm512_set1_epi32(int(x))}; }
QN_INLINE Ints load_ints(const void* from) { return {_mm512_loadu_si512(from)}; }
QN_INLINE void store(void* to, Ints x) { _mm512_storeu_si512(to, x.v); }

QN_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.v, b.v)}; }
QN_INLINE Ints operator|(Ints a, Ints b) { return {_mm512_or_si512(a.v, b.v)}; }
QN_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.v, b.v)}; }
QN_INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.v, b.v)}; }
QN_INLINE Ints operator<<(Ints x, int n) { return {_mm512_slli_epi32(x.v, unsigned(n))}; }
QN_INLINE Ints operator>>(Ints x, int n) { return {_mm512_srli_epi32(x.v, unsigned(n))}; }
QN_INLINE Ints shift_signed(Ints x, int n) { return {_mm512_srai_epi32(x.v, unsigned(n))}; }

QN_INLINE __m128i load_16(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
QN_INLINE Ints load_table(const void* from) { return {_mm512_broadcast_i32x4(load_16(from))}; }
QN_INLINE Ints look_up(Ints table, Ints index) { return {_mm512_shuffle_epi8(table.v, index.v)}; }

// Hides where x came from. Otherwise GCC computes all rows' addresses once, and reloads each from
// the stack for every use.
template <class T>
QN_INLINE T afresh(T x) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__("" : "+r"(x));
#endif
    return x;
}

QN_INLINE void load_columns(const char* rows, size_t stride, Ints (&c)[4]) {
    __m512i r[4];
    const size_t far = afresh(4 * stride), farthest = afresh(12 * stride);
    QN_UNROLL
    for (int i = 0; i < 4; ++i, rows += stride) {
        const char* row = afresh(rows);
        // Zen 4 loads into half a vector twice as fast as into a whole one.
        const __m256i low = _mm256_set_m128i(load_16(row + far), load_16(row)),
                      high = _mm256_set_m128i(load_16(row + farthest), load_16(row + 2 * far));
        r[i] = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
    }
    const __m512i a = _mm512_unpacklo_epi32(r[0], r[1]), b = _mm512_unpacklo_epi32(r[2], r[3]);
    c[0].v = _mm512_unpacklo_epi64(a, b);
    c[1].v = _mm512_unpackhi_epi64(a, b);
    const __m512i d = _mm512_unpackhi_epi32(r[0], r[1]), e = _mm512_unpackhi_epi32(r[2], r[3]);
    c[2].v = _mm512_unpacklo_epi64(d, e);
    c[3].v = _mm512_unpackhi_epi64(d, e);
}

QN_INLINE Ints lane_order(uint32_t order) {
    const auto lane = [=](uint32_t i) { return int(order + 0x04040404 * i); };
    return {_mm512_set4_epi32(lane(3), lane(2), lane(1), lane(0))};
}
QN_INLINE Ints reorder(Ints x, uint32_t order) { return look_up(x, lane_order(order)); }
QN_INLINE Ints distance(Ints a, Ints b) { return {_mm512_abs_epi8(_mm512_sub_epi8(a.v, b.v))}; }

// Each 16-bit half's entry. Bits above an index are ignored.
template <int kEntries>
QN_INLINE __m512i look_up_words(const uint16_t* table, __m512i index) {
    constexpr int kHalf = kEntries / 2;
    if constexpr (kEntries == 64) {
        return _mm512_permutex2var_epi16(load_ints(table).v, index, load_ints(table + kHalf).v);
    } else {
        return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(index, _mm512_set1_epi16(kHalf)),
                                       look_up_words<kHalf>(table, index),
                                       look_up_words<kHalf>(table + kHalf, index));
    }
}

// By permutations, unless the grid is so large that they cost more than loads.
template <int kCount, int kEntries, int kWeights>
QN_INLINE void gather(const Grid<kEntries, kWeights>& grid, const Ints& x, Ints* entries) {
    if constexpr (kEntries > 512) {
        __m256i low[kCount], high[kCount];
        gather_lanes(grid.entries, reinterpret_cast<const char*>(&x), low);
        gather_lanes(grid.entries, reinterpret_cast<const char*>(&x) + 32, high);
        for (int i = 0; i < kCount; ++i)
            entries[i].v = _mm512_inserti64x4(_mm512_castsi256_si512(low[i]), high[i], 1);
    } else {
        constexpr __mmask64 kLowHalves = 0x3333333333333333;
        const __m512i swap = lane_order(0x01000302).v;
        const auto expand = [levels = load_table(grid.levels)](Ints packed, int half) {
            if constexpr (kWeights == 8) return packed >> 2 * half & splat_ints(0x33333333);
            return look_up(levels, packed >> 4 * half & splat_ints(0x0f0f0f0f));
        };
        QN_UNROLL
        for (int i = 0; i < kCount / 2; ++i) {
            const Ints packed{look_up_words<kEntries>(grid.packed, (x >> 8 * i).v)};
            const __m512i front = expand(packed, 0).v, back = expand(packed, 1).v;
            entries[i].v = _mm512_mask_shuffle_epi8(front, ~kLowHalves, back, swap);
            entries[i + kCount / 2].v = _mm512_mask_shuffle_epi8(back, kLowHalves, front, swap);
        }
    }
}

QN_INLINE Floats to_floats(Ints x) { return {_mm512_cvtepi32_ps(x.v)}; }
QN_INLINE Floats as_floats(Ints x) { return {_mm512_castsi512_ps(x.v)}; }
QN_INLINE Ints as_ints(Floats x) { return {_mm512_castps_si512(x.v)}; }
QN_INLINE Floats halves_to_floats(Ints x) { return {_mm512_cvtph_ps(_mm512_cvtepi32_epi16(x.v))}; }

QN_INLINE void store_rounded(int8_t* to, const Floats (&x)[16 / kLanes]) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x[0].v)));
}

using Quad = const int8_t*;
QN_INLINE Quad load_quad(const int8_t* from) { return from; }
QN_INLINE Ints broadcast(Quad x, int i) {
    uint32_t four;
    std::memcpy(&four, x + 4 * i, sizeof four);
    return splat_ints(four);
}

}  // namespace qn::cpu::QN_ISA
