// The vector form's input: one chunk of one token, which a warp loads, converts and keeps to
// itself.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/products/weights.h"

namespace qn::cuda::gemv {

// A lane's share of a chunk of floats: four from each half, so that loads are whole cache lines.
struct Values {
    float v[8];

    __device__ __forceinline__ static Values of(float4 a, float4 b) {
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }

    // `size` floats remain from `chunk` on; zeros follow them.
    template <bool kRelaxed = false>
    __device__ __forceinline__ static Values load(const float* chunk, int size) {
        const auto four = [&](int first) {
            const float4* const p = reinterpret_cast<const float4*>(chunk + first);
            return first >= size ? float4{} : kRelaxed ? load_relaxed(p) : *p;
        };
        return of(four(4 * lane_index()), four(4 * lane_index() + kChunk / 2));
    }

    // Multiplies by a norm's weights, and returns the sum of squares before that.
    __device__ __forceinline__ float weigh(const Values& weights) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += v[i] * v[i], v[i] *= weights.v[i];
        return squares;
    }

    __device__ __forceinline__ void store(float* chunk, int size = kChunk) const {
        const int first = 4 * lane_index(), second = first + kChunk / 2;
        if (first < size) at<float4>(chunk + first) = make_float4(v[0], v[1], v[2], v[3]);
        if (second < size) at<float4>(chunk + second) = make_float4(v[4], v[5], v[6], v[7]);
    }
};

// A chunk as 16-bit integers, split into their high and low bytes, both signed.
struct alignas(16) Digits {
    uint32_t planes[2][kChunk / 4];

    // Returns the value of one unit.
    __device__ __forceinline__ float convert(const Values& x) {
        constexpr float kRange = 32000;
        // Adding this leaves the rounded value, plus 128, in a float's low bits.
        constexpr float kRounder = 0x1.8p23f + 128;
        // Compared as integers, so that a NaN wins and reaches the result.
        uint32_t largest = __float_as_uint(1e-30f);
#pragma unroll
        for (float v : x.v) largest = max(largest, __float_as_uint(v) & 0x7fffffff);
        const float top = __uint_as_float(__reduce_max_sync(kAllLanes, largest));
        const float factor = kRange * fast_reciprocal(top);
        const auto pair = [&](int i) {
            return __byte_perm(__float_as_uint(fmaf(x.v[i], factor, kRounder)),
                               __float_as_uint(fmaf(x.v[i + 1], factor, kRounder)), 0x5140);
        };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32_t a = pair(4 * half), b = pair(4 * half + 2);
            planes[0][half * kWarp + lane_index()] = __byte_perm(a, b, 0x7632);
            planes[1][half * kWarp + lane_index()] = __byte_perm(a, b, 0x5410) ^ 0x80808080;
        }
        return top * (1 / kRange);
    }
};

// Digits as the right operand of 8-bit tensor cores, for weights of format F.
//
// The quarters of a chunk have different scales and must not be summed. So the operand is block
// diagonal: columns 2t and 2t + 1, whose results go to lane t of every four, hold the high and the
// low bytes of quarter t and are zero elsewhere. One instruction then does the work of eight dp4a.
template <class F>
class Operand {
public:
    static constexpr int kParts = kQuarter / F::kScaled;  // runs of weights with one scale

    __device__ __forceinline__ Operand(const Digits& digits, int lane) {
        const int quarter = lane / 8;
        const uint32_t* mine = digits.planes[lane / 4 % 2] + quarter * (kQuarter / 4);
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
            if constexpr (F::kHasAcross) {
                const uint32_t word = mine[i + lane % 4];
#pragma unroll
                for (int j = 0; j < 4; ++j) words_[i + j] = j == quarter ? word : 0;
            } else {
                const uint4 w = quarter == lane % 4 ? at<uint4>(mine + i) : uint4{};
                words_[i] = w.x, words_[i + 1] = w.y, words_[i + 2] = w.z, words_[i + 3] = w.w;
            }
        }
        constexpr uint32_t k1 = 0x01010101, kOnes[8] = {k1, k1, k1, k1, k1, k1, k1, k1};
#pragma unroll
        for (int part = 0; part < kParts; ++part) sums[part] = dots(part, kOnes, kOnes, 0).x;
    }

    // `start` plus the products of a part with two rows' groups.
    __device__ __forceinline__ int2 dots(int part, const uint32_t (&upper)[8],
                                         const uint32_t (&lower)[8], int start) const {
        int d[4] = {};
#pragma unroll
        for (int i = part * F::kScaled / 4; i < (part + 1) * F::kScaled / 4; i += 2) {
            mma_u8_s8(d, {upper[i % 8], lower[i % 8], upper[i % 8 + 1], lower[i % 8 + 1]},
                      words_[i], words_[i + 1]);
        }
        return make_int2(256 * d[0] + d[1] + start, 256 * d[2] + d[3] + start);
    }

    int sums[kParts];

private:
    uint32_t words_[16];
};

}  // namespace qn::cuda::gemv
