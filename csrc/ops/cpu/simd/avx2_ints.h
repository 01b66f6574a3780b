// AVX2, all but the products. See ints.h.
#pragma once

#include "ops/cpu/simd/lane_gather.h"

namespace qn::cpu::QN_ISA {

struct Ints {
    __m256i v;
};

QN_INLINE Ints splat_ints(uint32_t x) { return {_mm256_set1_epi32(int(x))}; }
QN_INLINE Ints load_ints(const void* from) {
    return {_mm256_loadu_si256(static_cast<const __m256i*>(from))};
}
QN_INLINE void store(void* to, Ints x) { _mm256_storeu_si256(static_cast<__m256i*>(to), x.v); }

QN_INLINE Ints operator&(Ints a, Ints b) { return {_mm256_and_si256(a.v, b.v)}; }
QN_INLINE Ints operator|(Ints a, Ints b) { return {_mm256_or_si256(a.v, b.v)}; }
QN_INLINE Ints operator^(Ints a, Ints b) { return {_mm256_xor_si256(a.v, b.v)}; }
QN_INLINE Ints operator-(Ints a, Ints b) { return {_mm256_sub_epi32(a.v, b.v)}; }
QN_INLINE Ints operator<<(Ints x, int n) { return {_mm256_slli_epi32(x.v, n)}; }
QN_INLINE Ints operator>>(Ints x, int n) { return {_mm256_srli_epi32(x.v, n)}; }
QN_INLINE Ints shift_signed(Ints x, int n) { return {_mm256_srai_epi32(x.v, n)}; }

QN_INLINE Ints load_table(const void* from) {
    return {_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)))};
}
QN_INLINE Ints look_up(Ints table, Ints index) { return {_mm256_shuffle_epi8(table.v, index.v)}; }

QN_INLINE void load_columns(const char* rows, size_t stride, Ints (&c)[4]) {
    __m256i r[4];
    QN_UNROLL
    for (int i = 0; i < 4; ++i) {
        r[i] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows + (i + 4) * stride),
                                   reinterpret_cast<const __m128i*>(rows + i * stride));
    }
    const __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpacklo_epi32(r[2], r[3]);
    c[0].v = _mm256_unpacklo_epi64(a, b);
    c[1].v = _mm256_unpackhi_epi64(a, b);
    const __m256i d = _mm256_unpackhi_epi32(r[0], r[1]), e = _mm256_unpackhi_epi32(r[2], r[3]);
    c[2].v = _mm256_unpacklo_epi64(d, e);
    c[3].v = _mm256_unpackhi_epi64(d, e);
}

QN_INLINE Ints reorder(Ints x, uint32_t order) {
    const auto lane = [=](uint32_t i) { return int(order + 0x04040404 * i); };
    return look_up(x, {_mm256_setr_epi32(lane(0), lane(1), lane(2), lane(3), lane(0), lane(1),
                                         lane(2), lane(3))});
}
QN_INLINE Ints distance(Ints a, Ints b) { return {_mm256_abs_epi8(_mm256_sub_epi8(a.v, b.v))}; }

template <int kCount, int kEntries, int kWeights>
QN_INLINE void gather(const Grid<kEntries, kWeights>& grid, const Ints& x, Ints* entries) {
    __m256i found[kCount];
    gather_lanes(grid.entries, reinterpret_cast<const char*>(&x), found);
    for (int i = 0; i < kCount; ++i) entries[i].v = found[i];
}

QN_INLINE Floats to_floats(Ints x) { return {_mm256_cvtepi32_ps(x.v)}; }
QN_INLINE Floats as_floats(Ints x) { return {_mm256_castsi256_ps(x.v)}; }
QN_INLINE Ints as_ints(Floats x) { return {_mm256_castps_si256(x.v)}; }
QN_INLINE Floats halves_to_floats(Ints x) {
    const __m256i packed = _mm256_shuffle_epi8(x.v, _mm256_set1_epi64x(0x0d0c090805040100));
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)))};
}

QN_INLINE void store_rounded(int8_t* to, const Floats (&x)[16 / kLanes]) {
    const __m256i words =
        _mm256_packs_epi32(_mm256_cvtps_epi32(x[0].v), _mm256_cvtps_epi32(x[1].v));
    const __m128i mixed =
        _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi32(mixed, 0xd8));
}

using Quad = const int8_t*;
QN_INLINE Quad load_quad(const int8_t* from) { return from; }
QN_INLINE Ints broadcast(Quad x, int i) {
    uint32_t four;
    std::memcpy(&four, x + 4 * i, sizeof four);
    return splat_ints(four);
}

}  // namespace qn::cpu::QN_ISA
