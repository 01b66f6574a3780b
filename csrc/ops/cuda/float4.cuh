// Element-wise arithmetic on the four floats of one 16-byte access.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda {

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

__device__ __forceinline__ float dot(float4 a, float4 b, float sum = 0) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ __forceinline__ float4 sigmoid(float4 a) {
    return {sigmoid(a.x), sigmoid(a.y), sigmoid(a.z), sigmoid(a.w)};
}

__device__ __forceinline__ float4 silu(float4 a) { return a * sigmoid(a); }

// As one integer, because the compiler may split the store of a uint2 in two.
__device__ __forceinline__ void store_f16(__half* to, float4 a) {
    at<uint64_t>(to) = pack_f16(a.x, a.y) | uint64_t(pack_f16(a.z, a.w)) << 32;
}

__device__ __forceinline__ float4 unpack_f16(uint2 halves) {
    const float2 low = unpack_f16(halves.x), high = unpack_f16(halves.y);
    return {low.x, low.y, high.x, high.y};
}

}  // namespace qn::cuda
