// NEON with dot products. See ints.h.
#pragma once

namespace qn::cpu::neon {

inline constexpr bool kSignedWeights = true, kShortSums = false;

struct Ints {
    uint32x4_t v;
};

QN_INLINE Ints from_bytes(uint8x16_t x) { return {vreinterpretq_u32_u8(x)}; }
QN_INLINE uint8x16_t as_bytes(Ints x) { return vreinterpretq_u8_u32(x.v); }
QN_INLINE Ints from_signed(int32x4_t x) { return {vreinterpretq_u32_s32(x)}; }
QN_INLINE int32x4_t as_signed(Ints x) { return vreinterpretq_s32_u32(x.v); }

QN_INLINE Ints splat_ints(uint32_t x) { return {vdupq_n_u32(x)}; }
QN_INLINE Ints load_ints(const void* from) {
    return from_bytes(vld1q_u8(static_cast<const uint8_t*>(from)));
}
QN_INLINE void store(void* to, Ints x) { vst1q_u8(static_cast<uint8_t*>(to), as_bytes(x)); }

QN_INLINE Ints operator&(Ints a, Ints b) { return {vandq_u32(a.v, b.v)}; }
QN_INLINE Ints operator|(Ints a, Ints b) { return {vorrq_u32(a.v, b.v)}; }
QN_INLINE Ints operator^(Ints a, Ints b) { return {veorq_u32(a.v, b.v)}; }
QN_INLINE Ints operator-(Ints a, Ints b) { return {vsubq_u32(a.v, b.v)}; }
QN_INLINE Ints operator<<(Ints x, int n) { return {vshlq_u32(x.v, vdupq_n_s32(n))}; }
QN_INLINE Ints operator>>(Ints x, int n) { return x << -n; }
QN_INLINE Ints shift_signed(Ints x, int n) {
    return from_signed(vshlq_s32(as_signed(x), vdupq_n_s32(-n)));
}

QN_INLINE Ints load_table(const void* from) { return load_ints(from); }
QN_INLINE Ints look_up(Ints table, Ints index) {
    return from_bytes(vqtbl1q_u8(as_bytes(table), as_bytes(index)));
}

QN_INLINE void load_columns(const char* rows, size_t stride, Ints (&c)[4]) {
    const auto row = [=](int i) { return load_ints(rows + i * stride).v; };
    const uint32x4x2_t even = vzipq_u32(row(0), row(2)), odd = vzipq_u32(row(1), row(3));
    c[0].v = vzip1q_u32(even.val[0], odd.val[0]);
    c[1].v = vzip2q_u32(even.val[0], odd.val[0]);
    c[2].v = vzip1q_u32(even.val[1], odd.val[1]);
    c[3].v = vzip2q_u32(even.val[1], odd.val[1]);
}

QN_INLINE Ints reorder(Ints x, uint32_t order) {
    const uint32_t index[4] = {order, order + 0x04040404, order + 0x08080808, order + 0x0c0c0c0c};
    return look_up(x, {vld1q_u32(index)});
}
QN_INLINE Ints distance(Ints a, Ints b) { return from_bytes(vabdq_u8(as_bytes(a), as_bytes(b))); }
template <int kCount, int kEntries, int kWeights>
QN_INLINE void gather(const Grid<kEntries, kWeights>& grid, const Ints& x, Ints* entries) {
    constexpr int kBits = 32 / kCount;
    uint32_t indices[kLanes];
    store(indices, x);
    QN_UNROLL
    for (int i = 0; i < kCount; ++i) {
        const auto at = [&](int lane) {
            return grid.entries + (indices[lane] >> kBits * i & ((1u << kBits) - 1));
        };
        const uint32x4_t two = vld1q_lane_u32(at(1), vld1q_dup_u32(at(0)), 1);
        entries[i].v = vld1q_lane_u32(at(3), vld1q_lane_u32(at(2), two, 2), 3);
    }
}

QN_INLINE Floats to_floats(Ints x) { return {vcvtq_f32_s32(as_signed(x))}; }
QN_INLINE Floats as_floats(Ints x) { return {vreinterpretq_f32_u32(x.v)}; }
QN_INLINE Ints as_ints(Floats x) { return {vreinterpretq_u32_f32(x.v)}; }
QN_INLINE Floats halves_to_floats(Ints x) {
    return {vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(x.v)))};
}

QN_INLINE void store_rounded(int8_t* to, const Floats (&x)[16 / kLanes]) {
    const auto words = [&](int i) {
        return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[i].v)), vcvtnq_s32_f32(x[i + 1].v));
    };
    vst1q_s8(to, vqmovn_high_s16(vqmovn_s16(words(0)), words(2)));
}

using Quad = int8x16_t;
QN_INLINE Quad load_quad(const int8_t* from) { return vld1q_s8(from); }

QN_INLINE Ints widen(Ints sums) { return sums; }
QN_INLINE Ints dot(Ints sums, Ints w, Ints x) {
    return from_signed(
        vdotq_s32(as_signed(sums), vreinterpretq_s8_u32(w.v), vreinterpretq_s8_u32(x.v)));
}
template <int kCount>
QN_INLINE void dot_short(Ints (&sums)[kCount], const Ints (&w)[kCount], Quad x, int i) {
    for (int s = 0; s < kCount; ++s) {
        const int32x4_t sum = as_signed(sums[s]);
        const int8x16_t weights = vreinterpretq_s8_u32(w[s].v);
        // The lane has to be a constant expression.
        sums[s] = from_signed(i == 0   ? vdotq_laneq_s32(sum, weights, x, 0)
                              : i == 1 ? vdotq_laneq_s32(sum, weights, x, 1)
                              : i == 2 ? vdotq_laneq_s32(sum, weights, x, 2)
                                       : vdotq_laneq_s32(sum, weights, x, 3));
    }
}

using Total = Ints;
QN_INLINE Total no_total() { return splat_ints(0); }
QN_INLINE Ints to_multiplier(Ints scale) { return scale; }
QN_INLINE Total add_scaled(Total total, Ints sums, Ints multiplier) {
    return {vmlaq_u32(total.v, sums.v, multiplier.v)};
}

}  // namespace qn::cpu::neon
