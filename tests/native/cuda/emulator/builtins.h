// CUDA C++'s keywords, vector types and built-in functions, for a host compiler.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

// As strictly aligned as on the GPU, which -fsanitize=alignment then checks.
#define QN_VECTORS(name, T)                                    \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
QN_VECTORS(float, float)
QN_VECTORS(int, int)
QN_VECTORS(uint, unsigned)
QN_VECTORS(char, signed char)
#undef QN_VECTORS

struct float3 {
    float x, y, z;
};

namespace emulator {

template <class To, class From>
To bits(From from) {
    return __builtin_bit_cast(To, from);
}

template <class T>
struct Shuffle {
    T value;
    int source;
    T result = {};
    static void run(Shuffle* const* lanes) {
        for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[lanes[i]->source]->value;
    }
};

// Gives every lane the fold of all lanes' values.
template <class T>
struct Reduce {
    T value;
    T (*fold)(T, T);
    static void run(Reduce* const* lanes) {
        T all = lanes[0]->value;
        for (int i = 1; i < 32; ++i) all = lanes[0]->fold(all, lanes[i]->value);
        for (int i = 0; i < 32; ++i) lanes[i]->value = all;
    }
};

inline int lane() { return int(threadIdx.x % 32); }

}  // namespace emulator

// ---- Warps and blocks. Masks must name the whole warp. ----

template <class T>
T __shfl_sync(unsigned, T x, int source, int width = 32) {
    const int first = emulator::lane() & -width;
    return emulator::collective(emulator::Shuffle<T>{x, first + (source & (width - 1))}).result;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int flip) {
    return __shfl_sync(mask, x, emulator::lane() ^ flip);
}

template <class T>
T __shfl_up_sync(unsigned mask, T x, int delta, int width = 32) {
    const int i = emulator::lane() % width;
    return __shfl_sync(mask, x, i >= delta ? i - delta : i, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T x, int delta, int width = 32) {
    const int i = emulator::lane() % width;
    return __shfl_sync(mask, x, i + delta < width ? i + delta : i, width);
}

#define QN_REDUCE(name, expression)                                                              \
    template <class T>                                                                           \
    T name(unsigned, T x) {                                                                      \
        return emulator::collective(emulator::Reduce<T>{x, [](T a, T b) { return expression; }}) \
            .value;                                                                              \
    }
QN_REDUCE(__reduce_add_sync, a + b)
QN_REDUCE(__reduce_or_sync, a | b)
QN_REDUCE(__reduce_max_sync, a > b ? a : b)
QN_REDUCE(__reduce_min_sync, a < b ? a : b)
#undef QN_REDUCE

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    return __reduce_or_sync(mask, unsigned(vote) << emulator::lane());
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline void __syncwarp() {
    emulator::meet_warp(nullptr, [](void* const*) {});
}
inline void __syncthreads() { emulator::barrier(0, 0); }
inline void __threadfence() {}

// ---- Memory ----

template <class T>
T __ldg(const T* p) {
    return *p;
}
template <class T>
T __ldcg(const T* p) {
    return *p;
}

template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
T atomicAdd(T* p, T x) {
    return (*p += x) - x;
}

template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
T atomicMax(T* p, T x) {
    const T old = *p;
    *p = old < x ? x : old;
    return old;
}

inline unsigned atomicOr(unsigned* p, unsigned x) { return std::exchange(*p, *p | x); }

inline unsigned atomicInc(unsigned* p, unsigned last) {
    const unsigned old = *p;
    *p = old >= last ? 0 : old + 1;
    return old;
}

// ---- Arithmetic ----

template <class T>
T min(T a, T b) {
    return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
    return a < b ? b : a;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void sincospif(float x, float* sine, float* cosine) {
    *sine = float(sin(M_PI * x)), *cosine = float(cos(M_PI * x));
}
inline int __float2int_rn(float x) { return int(lrintf(x)); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bits<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline float __int_as_float(int x) { return emulator::bits<float>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(int(x)); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return unsigned((uint64_t(high) << 32 | low) >> (shift & 31));
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned r = 0;
    for (int i = 0; i < 4; ++i) r |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return r;
}

inline int __dp4a(int a, int b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += int8_t(a >> i) * int8_t(b >> i);
    return sum;
}
