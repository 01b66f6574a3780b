// Half precision on the emulator.
#pragma once

#include "builtins.h"

struct __half {
    _Float16 value;
};

struct alignas(4) __half2 {
    __half x, y;
};

inline float __half2float(__half h) { return float(h.value); }
inline __half __float2half_rn(float x) { return {_Float16(x)}; }
inline __half __ushort_as_half(unsigned short x) { return emulator::bits<__half>(x); }
inline unsigned short __half_as_ushort(__half h) { return emulator::bits<unsigned short>(h); }

inline float2 __half22float2(__half2 h) { return {__half2float(h.x), __half2float(h.y)}; }
inline __half2 __half2half2(__half h) { return {h, h}; }
inline __half2 __floats2half2_rn(float x, float y) { return {{_Float16(x)}, {_Float16(y)}}; }
inline __half2 __float2half2_rn(float x) { return __floats2half2_rn(x, x); }

inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
    const float2 x = __half22float2(a), y = __half22float2(b), z = __half22float2(c);
    return __floats2half2_rn(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
}
inline __half2 __hmul2(__half2 a, __half2 b) { return __hfma2(a, b, __float2half2_rn(-0.f)); }
inline __half2 __hadd2(__half2 a, __half2 b) { return __hfma2(a, __float2half2_rn(1), b); }
inline __half2 __hsub2(__half2 a, __half2 b) { return __hfma2(b, __float2half2_rn(-1), a); }
