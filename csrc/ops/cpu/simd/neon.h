// NEON with dot products. See simd.h.
#pragma once

#include <arm_neon.h>

namespace qn::cpu::neon {

inline constexpr int kLanes = 4, kRegisters = 32;

struct Floats {
    float32x4_t v;
};

QN_INLINE uint16x4_t load_halves(const void* from) {
    return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from)));
}

QN_INLINE Floats splat(float x) { return {vdupq_n_f32(x)}; }
QN_INLINE Floats load(const float* from) { return {vld1q_f32(from)}; }
QN_INLINE Floats load_f16(const void* from) {
    return {vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)))};
}
QN_INLINE Floats splat_f16(const void* from) {
    int16_t half;
    std::memcpy(&half, from, sizeof half);
    return {vcvt_f32_f16(vreinterpret_f16_s16(vdup_n_s16(half)))};
}
QN_INLINE Floats load_bf16(const void* from) {
    return {vreinterpretq_f32_u32(vshll_n_u16(load_halves(from), 16))};
}
QN_INLINE Floats load_i8(const void* from) {
    int32_t bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    const int16x8_t wide = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes)));
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide)))};
}
QN_INLINE void store(float* to, Floats x) { vst1q_f32(to, x.v); }
QN_INLINE void store_f16(void* to, Floats x) {
    vst1_u8(static_cast<uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32(x.v)));
}

QN_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.v, b.v)}; }
QN_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.v, b.v)}; }
QN_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.v, b.v)}; }
QN_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.v, b.v)}; }
QN_INLINE Floats fma(Floats a, Floats b, Floats c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
QN_INLINE Floats fnma(Floats a, Floats b, Floats c) { return {vfmsq_f32(c.v, a.v, b.v)}; }
QN_INLINE Floats min(Floats a, Floats b) { return {vminq_f32(a.v, b.v)}; }
QN_INLINE Floats max(Floats a, Floats b) { return {vmaxq_f32(a.v, b.v)}; }

QN_INLINE float sum_of(Floats x) { return vaddvq_f32(x.v); }
QN_INLINE float max_of(Floats x) { return vmaxvq_f32(x.v); }

QN_INLINE Floats nearest(Floats x) { return {vrndnq_f32(x.v)}; }
QN_INLINE Floats power_of_two(Floats n) {
    const int32x4_t biased = vaddq_s32(vcvtq_s32_f32(n.v), vdupq_n_s32(127));
    return {vreinterpretq_f32_s32(vshlq_n_s32(biased, 23))};
}

QN_INLINE void transpose(Floats (&x)[kLanes]) {
    const float32x4x2_t even = vzipq_f32(x[0].v, x[2].v), odd = vzipq_f32(x[1].v, x[3].v);
    x[0].v = vzip1q_f32(even.val[0], odd.val[0]);
    x[1].v = vzip2q_f32(even.val[0], odd.val[0]);
    x[2].v = vzip1q_f32(even.val[1], odd.val[1]);
    x[3].v = vzip2q_f32(even.val[1], odd.val[1]);
}

}  // namespace qn::cpu::neon
