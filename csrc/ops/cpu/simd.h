// Float vectors of the instruction set that this source is being compiled for (see isa.h).
//
// Each file in simd/ defines the same primitives:
//   Floats, whose member v is the native register;   kLanes floats in each;   kRegisters of them
//   splat, splat_f16, load, load_f16, load_bf16, load_i8, store, store_f16      at any alignment
//   + - * /   fma(a, b, c) = a b + c   fnma(a, b, c) = c - a b   min, max      a NaN in b stays
//   sum_of, max_of      across the lanes
//   nearest, power_of_two      the latter for whole numbers from -127, which gives 0, to 127
//   transpose      of kLanes vectors
#pragma once

#include <cstdint>
#include <cstring>

#if defined(_MSC_VER) && !defined(__clang__)
#define QN_INLINE __forceinline
#define QN_NOINLINE __declspec(noinline)
#define QN_INLINE_LAMBDA
#define QN_UNROLL
#define QN_NO_UNROLL
#elif defined(QN_SANITIZE)
#define QN_INLINE inline
#define QN_NOINLINE
#define QN_INLINE_LAMBDA
#define QN_UNROLL
#define QN_NO_UNROLL
#else
#define QN_INLINE inline __attribute__((always_inline))
#define QN_NOINLINE __attribute__((noinline))
#define QN_INLINE_LAMBDA __attribute__((always_inline))
// An array of vectors lives in registers only if every loop over it is unrolled.
#define QN_UNROLL _Pragma("GCC unroll 32")
#define QN_NO_UNROLL _Pragma("GCC unroll 1")
#endif

#if defined(QN_ISA_AVX512) || defined(QN_ISA_AVX512BW)
#define QN_ISA_ANY_AVX512
#include "ops/cpu/simd/avx512.h"
#elif defined(QN_ISA_AVX2)
#include "ops/cpu/simd/avx2.h"
#elif defined(QN_ISA_NEON)
#include "ops/cpu/simd/neon.h"
#elif defined(QN_ISA_SCALAR)
#include "ops/cpu/simd/scalar.h"
#else
#error "Only a kernel's source may include simd.h: list it in ops/cpu/CMakeLists.txt"
#endif

namespace qn::cpu::QN_ISA {

QN_INLINE Floats zero() { return splat(0.0f); }

// The first n floats, or kLanes if n is more. The other lanes are zero.
QN_INLINE Floats load_first(const float* from, int64_t n) {
    if (n >= kLanes) return load(from);
    float lanes[kLanes] = {};
    std::memcpy(lanes, from, size_t(n) * sizeof(float));
    return load(lanes);
}

QN_INLINE void store_first(float* to, Floats x, int64_t n) {
    if (n >= kLanes) return store(to, x);
    float lanes[kLanes];
    store(lanes, x);
    std::memcpy(to, lanes, size_t(n) * sizeof(float));
}

// Pins a value to a register at this point. Otherwise GCC repeats a load in each of its uses, or
// reorders a tile's integer sums until they spill.
QN_INLINE Floats in_register(Floats x) {
#if defined(__GNUC__) && (defined(QN_ISA_AVX2) || defined(QN_ISA_ANY_AVX512))
    __asm__("" : "+v"(x.v));
#endif
    return x;
}

// Within 2 ulp. Exactly 0 from -88 down, and e^88 from 88 up.
QN_INLINE Floats exp(Floats x) {
    x = min(splat(88.0f), max(splat(-88.0f), x));
    const Floats n = nearest(x * splat(1.44269504f));
    // ln 2 comes in two parts, so that the first product is exact.
    const Floats r = fnma(n, splat(1.42860677e-6f), fnma(n, splat(0.693145752f), x));
    Floats p = fma(splat(8.29031412e-3f), r, splat(4.18979302e-2f));
    p = fma(p, r, splat(0.166676357f));
    p = fma(p, r, splat(0.499991506f));
    p = fma(p, r, splat(0.999999702f));
    return fma(p, r, splat(1.0f)) * power_of_two(n);
}

QN_INLINE Floats sigmoid(Floats x) { return splat(1.0f) / (splat(1.0f) + exp(zero() - x)); }
QN_INLINE Floats silu(Floats x) { return x / (splat(1.0f) + exp(zero() - x)); }

// Asks for a cache line ahead of its use. Any address will do.
QN_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(address);
#elif defined(QN_ISA_AVX2) || defined(QN_ISA_ANY_AVX512)
    _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
#endif
}

// The same, but only as far as the second-level cache.
QN_INLINE void prefetch_far([[maybe_unused]] const void* address) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(address, 0, 2);
#elif defined(QN_ISA_AVX2) || defined(QN_ISA_ANY_AVX512)
    _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
#endif
}

}  // namespace qn::cpu::QN_ISA
