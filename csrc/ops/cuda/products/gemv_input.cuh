// The vector form's input, as one warp holds it.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda::gemv {

// A chunk of a vector, 8 consecutive values in each lane; zeros past its end.
struct Values {
    float v[8];

    __device__ __forceinline__ static Values load(const float* mine, bool present) {
        float4 a = {}, b = {};
        if (present) {
            a = at<float4>(mine);
            b = at<float4>(mine + 4);
        }
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

// A chunk as 16-bit integers, in the form of an 8-bit tensor core's right operand.
//
// The four lanes that share a row of weights hold different groups, with different scales, and must
// not be summed. So the operand is block diagonal: columns 2t and 2t + 1, whose results go to lane
// t, hold the high and the low bytes of quarter t and are zero elsewhere. One instruction then does
// the work of eight dp4a.
struct Digits {
    struct Scratch {
        uint2 bytes[2][kWarp];
        int sums[kWarp];
    };

    uint32_t words[16];
    int sums[4];  // of each 16 values in this lane's quarter
    float unit;

    __device__ __forceinline__ void convert(const Values& x, Scratch& scratch) {
        constexpr float kRange = 32000;
        // Adding this leaves the rounded value, plus 128, in a float's low bits.
        constexpr float kRounder = 0x1.8p23f + 128;
        const int lane = lane_index();

        // Compared as integers, so that a NaN wins and reaches the result.
        uint32_t largest = __float_as_uint(1e-30f);
#pragma unroll
        for (float v : x.v) largest = max(largest, __float_as_uint(v) & 0x7fffffff);
        const float top = __uint_as_float(__reduce_max_sync(kAllLanes, largest));
        const float factor = kRange * fast_reciprocal(top);
        unit = top * (1 / kRange);

        uint32_t pairs[4], sum = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t a = __float_as_uint(fmaf(x.v[2 * i], factor, kRounder));
            const uint32_t b = __float_as_uint(fmaf(x.v[2 * i + 1], factor, kRounder));
            pairs[i] = __byte_perm(a, b, 0x5140) ^ 0x8080;
            sum += a + b;
        }
        __syncwarp();
#pragma unroll
        for (int low = 0; low < 2; ++low) {
            const uint32_t pick = low ? 0x5410 : 0x7632;
            scratch.bytes[low][lane] = make_uint2(__byte_perm(pairs[0], pairs[1], pick),
                                                  __byte_perm(pairs[2], pairs[3], pick));
        }
        scratch.sums[lane] = int(sum - 8 * __float_as_uint(kRounder));
        __syncwarp();

        const int column = lane / 4, first = lane % 4 * 8;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            uint4 w = {};
            if (column / 2 == lane % 4) w = at<uint4>(&scratch.bytes[column % 2][first + 2 * i]);
            words[4 * i] = w.x, words[4 * i + 1] = w.y;
            words[4 * i + 2] = w.z, words[4 * i + 3] = w.w;
            const int2 halves = at<int2>(&scratch.sums[first + 2 * i]);
            sums[i] = halves.x + halves.y;
        }
    }
};

}  // namespace qn::cuda::gemv
