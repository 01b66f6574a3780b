// Plain C++, for any processor. See simd.h.
#pragma once

namespace qn::cpu::scalar {

inline constexpr int kLanes = 1, kRegisters = 16;

struct Floats {
    float v;
};

template <class T>
QN_INLINE T read(const void* from) {
    T x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

QN_INLINE float from_bits(uint32_t bits) { return read<float>(&bits); }

QN_INLINE Floats splat(float x) { return {x}; }
QN_INLINE Floats load(const float* from) { return {read<float>(from)}; }
QN_INLINE Floats load_f16(const void* from) {
    const uint32_t half = read<uint16_t>(from), rest = half & 0x7fff;
    const uint32_t bias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
    const float size =
        rest < 0x400 ? float(rest) * 0x1p-24f : from_bits((rest << 13) + (bias << 23));
    return {half & 0x8000 ? -size : size};
}
QN_INLINE Floats splat_f16(const void* from) { return load_f16(from); }
QN_INLINE Floats load_bf16(const void* from) {
    return {from_bits(uint32_t(read<uint16_t>(from)) << 16)};
}
QN_INLINE Floats load_i8(const void* from) { return {float(read<int8_t>(from))}; }
QN_INLINE void store(float* to, Floats x) { *to = x.v; }
QN_INLINE void store_f16(void* to, Floats x) {
    const uint32_t bits = read<uint32_t>(&x.v), rest = bits & 0x7fffffff;
    uint32_t size = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
    if (rest < 0x38800000) {  // below 2^-14: adding 0.5 rounds to the halves' last place
        const float shifted = from_bits(rest) + 0.5f;
        size = read<uint32_t>(&shifted) - 0x3f000000;
    } else if (rest < 0x47800000) {
        size = (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    }
    const uint16_t half = uint16_t((bits >> 16 & 0x8000) | size);
    std::memcpy(to, &half, sizeof half);
}

QN_INLINE Floats operator+(Floats a, Floats b) { return {a.v + b.v}; }
QN_INLINE Floats operator-(Floats a, Floats b) { return {a.v - b.v}; }
QN_INLINE Floats operator*(Floats a, Floats b) { return {a.v * b.v}; }
QN_INLINE Floats operator/(Floats a, Floats b) { return {a.v / b.v}; }
QN_INLINE Floats fma(Floats a, Floats b, Floats c) { return {a.v * b.v + c.v}; }
QN_INLINE Floats fnma(Floats a, Floats b, Floats c) { return {c.v - a.v * b.v}; }
QN_INLINE Floats min(Floats a, Floats b) { return a.v < b.v ? a : b; }
QN_INLINE Floats max(Floats a, Floats b) { return a.v > b.v ? a : b; }

QN_INLINE float sum_of(Floats x) { return x.v; }
QN_INLINE float max_of(Floats x) { return x.v; }

// Floats near 1.5 * 2^23 are whole numbers, which their low bits hold. Exact for |x| < 2^22.
QN_INLINE Floats nearest(Floats x) { return {(x.v + 0x1.8p23f) - 0x1.8p23f}; }
QN_INLINE Floats power_of_two(Floats n) {
    const float biased = n.v + (0x1.8p23f + 127);
    return {from_bits(read<uint32_t>(&biased) << 23)};
}

QN_INLINE void transpose(Floats (&)[kLanes]) {}

}  // namespace qn::cpu::scalar
