// Small device functions that many kernels share.
#pragma once

#include <cstring>

#include "base/tensor.h"
#include "ops/cuda/ptx.cuh"

namespace qn::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;
inline constexpr float kLog2E = 1.44269504089f;

__device__ __forceinline__ int lane_index() { return int(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp_index() { return int(threadIdx.x / kWarp); }

// Tells the compiler that all lanes agree on x, which then takes no register of theirs. The whole
// warp must call.
template <class T>
__device__ __forceinline__ T uniform(T x) {
    return __shfl_sync(kAllLanes, x, 0);
}

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// opaque() for a pointer.
template <class T>
__device__ __forceinline__ T* opaque_pointer(T* p) {
    const int2 words = bit_cast<int2>(p);
    return bit_cast<T*>(make_int2(opaque(words.x), opaque(words.y)));
}

// The object of type T at an address that is aligned for it: one wide load or store.
template <class T>
__device__ __forceinline__ T& at(void* p) {
    return *static_cast<T*>(p);
}

template <class T>
__device__ __forceinline__ const T& at(const void* p) {
    return *static_cast<const T*>(p);
}

// Over each run of kLanes lanes, all of which get the same bits. The whole warp must call.
template <int kLanes = kWarp, class T>
__device__ __forceinline__ T warp_sum(T x) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
    return x;
}

template <int kLanes = kWarp>
__device__ __forceinline__ float warp_max(float x) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
        x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
    }
    return x;
}

// Over this lane and all lower ones. The whole warp must call.
template <class T>
__device__ __forceinline__ T warp_prefix_sum(T x) {
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
        const T lower = __shfl_up_sync(kAllLanes, x, step);
        if (lane_index() >= step) x += lower;
    }
    return x;
}

// Over two lanes that differ in `bit`: the sum of a in the lower, and of b in the upper.
__device__ __forceinline__ float fold(float a, float b, int bit) {
    const bool upper = lane_index() & bit;
    return (upper ? b : a) + __shfl_xor_sync(kAllLanes, upper ? a : b, bit);
}

// Integers in the order of their floats, NaNs included. None is zero, which can stand for "none".
__device__ __forceinline__ uint32_t sort_key(float x) {
    const uint32_t bits = __float_as_uint(x);
    return max(bits ^ (uint32_t(int(bits) >> 31) | 0x80000000), 1u);
}

__device__ __forceinline__ float from_sort_key(uint32_t key) {
    return __uint_as_float(key ^ (uint32_t(int(~key) >> 31) | 0x80000000));
}

// Of small numbers, sooner than integers can.
__device__ __forceinline__ int quotient(int n, int divisor) {
    return int((float(n) + 0.5f) * fast_reciprocal(float(divisor)));
}

__device__ __forceinline__ float2 unpack_f16(uint32_t pair) {
    return __half22float2(bit_cast<__half2>(pair));
}

__device__ __forceinline__ float rms_factor(float squares, int count, float eps) {
    return rsqrtf(squares * fast_reciprocal(float(count)) + eps);
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }
__device__ __forceinline__ float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

}  // namespace qn::cuda
