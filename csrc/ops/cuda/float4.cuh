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

__device__ __forceinline__ uint2 pack_f16(float4 a) {
    return {pack_f16(a.x, a.y), pack_f16(a.z, a.w)};
}

__device__ __forceinline__ float4 unpack_f16(uint2 halves) {
    const float2 low = unpack_f16(halves.x), high = unpack_f16(halves.y);
    return {low.x, low.y, high.x, high.y};
}

}  // namespace qn::cuda
