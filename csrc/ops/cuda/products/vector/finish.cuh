// The end of a block of the vector form.
#pragma once

#include "ops/cuda/products/vector/block.cuh"

namespace qn::cuda::gemv {

// Adds up the terms once the helper has served. It holds what that takes in registers: a parameter
// that misses the constant cache then would wait behind all the weights in flight.
class Finisher {
public:
    __device__ __forceinline__ Finisher(const Block& block, int n_rows, const ProductInput& in,
                                        int n_in)
        : n_rows(uniform(n_rows)),
          squares_(uniform(block.layout().sums)),
          pitch_(uniform(block.layout().terms * int(sizeof(float)))),
          mean_(uniform(in.norm ? fast_reciprocal(float(n_in)) : 0.f)),
          eps_(uniform(in.eps)) {}

    // Two sums, each in a fixed order, times the norm's factor if the input has one.
    __device__ __forceinline__ float2 totals(int a, int b) const {
        float3 total = {};
        int i = 0;
#pragma unroll 1
        do {
            const auto eight = [&](int sum) {
                const uint8_t* p = dynamic_shared<uint8_t>() + (squares_ + (sum + 1) * pitch_ + i);
                const float4 u = at<float4>(p), v = at<float4>(p + 16);
                return ((u.x + u.y) + (u.z + u.w)) + ((v.x + v.y) + (v.z + v.w));
            };
            total.x += eight(a), total.y += eight(b), total.z += eight(-1);
        } while ((i += 32) < pitch_ - 16);
        const float factor = mean_ > 0 ? rsqrtf(total.z * mean_ + eps_) : 1;
        return make_float2(factor * total.x, factor * total.y);
    }

    // A float beside each sum's terms, which no total includes.
    __device__ __forceinline__ float& spare(int sum) const {
        return at<float>(dynamic_shared<uint8_t>() + (squares_ + (sum + 2) * pitch_ - 4));
    }

    const int n_rows;

private:
    const int squares_, pitch_;  // in bytes
    const float mean_, eps_;
};

}  // namespace qn::cuda::gemv
