// The heart of the vector form: a warp multiplies one chunk of some staged rows by one token.
//
// Warps split a row's chunks, not the rows. So each loads and converts only its own 256 inputs, no
// barrier stands between the previous kernel's end and the products, and the norm's factor, which
// needs the whole token, is applied to the sums.
#pragma once

#include <algorithm>

#include "ops/cuda/gemv.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/staging.cuh"

namespace qn::cuda::gemv {

inline constexpr int kTileRows = 16;

// A chunk of a vector, 8 consecutive values in each lane; zeros past its end.
struct Values {
    float v[8];

    __device__ __forceinline__ static Values load(const float* vector, int size, int chunk) {
        const int first = chunk * kChunk + 8 * lane_index();
        float4 a = {}, b = {};
        if (first < size) {
            a = __ldcg(&at<float4>(vector + first));
            b = __ldcg(&at<float4>(vector + first + 4));
        }
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }

    // Multiplies by the norm's weights, and returns the chunk's sum of squares before that.
    __device__ __forceinline__ float weigh(const Values& weights) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += v[i] * v[i], v[i] *= weights.v[i];
        return warp_sum(squares);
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

template <class F>
__device__ __forceinline__ void add_quantized(const Strip& strip, int chunk, const uint8_t* buffer,
                                              const Digits& x, const Codebooks* books,
                                              float* sums) {
    constexpr int kWords = F::kSpan / 4;
    const int lane = lane_index(), quarter = strip.quarter(chunk), last = strip.n_rows - 1;
#pragma unroll 1
    for (int row = lane / 4; row - lane / 4 <= last; row += kTileRows) {
        const uint8_t* rows[2] = {strip.staged(min(row, last), chunk, buffer),
                                  strip.staged(min(row + 8, last), chunk, buffer)};
        float dots[2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Group w[2] = {F::decode(rows[0], quarter, half, books),
                                F::decode(rows[1], quarter, half, books)};
#pragma unroll
            for (int part = 0; part < 8 / kWords; ++part) {
                int d[4] = {};
#pragma unroll
                for (int i = part * kWords; i < (part + 1) * kWords; i += 2) {
                    mma_u8_s8(d, {w[0].q[i], w[1].q[i], w[0].q[i + 1], w[1].q[i + 1]},
                              x.words[8 * half + i], x.words[8 * half + i + 1]);
                }
                const int sum = x.sums[2 * half + part] + (kWords == 8 ? x.sums[2 * half + 1] : 0);
#pragma unroll
                for (int r = 0; r < 2; ++r) {
                    const int dot = 256 * d[2 * r] + d[2 * r + 1] - F::kZero * sum;
                    dots[r] += w[r].scale[part] * float(dot);
                    if constexpr (F::kHasMin) dots[r] -= w[r].min[part] * float(sum);
                }
            }
        }
        // Even lanes collect the upper row and odd lanes the lower.
        const bool odd = lane % 2;
        float dot =
            (odd ? dots[1] : dots[0]) + __shfl_xor_sync(kAllLanes, odd ? dots[0] : dots[1], 1);
        dot += __shfl_xor_sync(kAllLanes, dot, 2);
        if (lane % 4 < 2 && row + 8 * odd <= last) sums[row + 8 * odd] += dot * x.unit;
    }
}

template <class F>
__device__ __forceinline__ void add_floating(const Strip& strip, int chunk, const uint8_t* buffer,
                                             const Values& x, float* sums) {
    const int lane = lane_index(), last = strip.n_rows - 1;
    const int first = chunk * kChunk + 8 * lane < strip.matrix.n_in ? 8 * lane : 0;
#pragma unroll 1
    for (int row = 0; row <= last; row += 4) {
        float dots[4] = {};
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            float w[8];
            F::load(buffer + min(row + r, last) * strip.matrix.pitch + first * F::kBytes, w);
#pragma unroll
            for (int i = 0; i < 8; ++i) dots[r] += w[i] * x.v[i];
        }
        // Each exchange halves the rows that a lane sums, until lanes 8r to 8r + 7 hold row r.
        const auto fold = [&](float a, float b, int bit) {
            return (lane & bit ? b : a) + __shfl_xor_sync(kAllLanes, lane & bit ? a : b, bit);
        };
        const float dot =
            warp_sum<8>(fold(fold(dots[0], dots[2], 16), fold(dots[1], dots[3], 16), 8));
        if (lane % 8 == 0 && row + lane / 8 <= last) sums[row + lane / 8] += dot;
    }
}

// sums[r] += row r . x, over one staged chunk. Quantised rows need x's `digits`.
__device__ __forceinline__ void add_products(const Strip& strip, int chunk, const uint8_t* buffer,
                                             const Values& x, const Digits& digits,
                                             const Codebooks* books, float* sums) {
    with_format(strip.matrix.type, [&](auto format) {
        using F = decltype(format);
        if constexpr (F::kQuantized) {
            add_quantized<F>(strip, chunk, buffer, digits, books, sums);
        } else {
            add_floating<F>(strip, chunk, buffer, x, sums);
        }
    });
}

// A block's shared memory: for each warp its weights, its scratch and its sums; then the codebooks.
struct Layout {
    int n_warps, weight_bytes, n_sums;

    constexpr int warp_bytes() const {
        return weight_bytes + int(sizeof(Digits::Scratch)) + round_up(4 * n_sums, 16);
    }
    constexpr int bytes() const { return n_warps * warp_bytes(); }

    Grid grid(dim3 blocks, const Codebooks* books) const {
        return {blocks, n_warps * kWarp, size_t(bytes() + codebook_bytes(books))};
    }

    __device__ __forceinline__ uint8_t* weights(int warp = warp_index()) const {
        return dynamic_shared<uint8_t>() + warp * warp_bytes();
    }
    __device__ __forceinline__ Digits::Scratch& scratch() const {
        return at<Digits::Scratch>(weights() + weight_bytes);
    }
    __device__ __forceinline__ float* sums(int warp = warp_index()) const {
        return &at<float>(weights(warp) + weight_bytes + sizeof(Digits::Scratch));
    }

    // Clears this warp's sums and stages the codebooks.
    __device__ __forceinline__ const Codebooks* prepare(const Codebooks* books) const {
#pragma unroll 1
        for (int i = lane_index(); i < n_sums; i += kWarp) sums()[i] = 0;
        __syncwarp();
        return stage_codebooks(books, weights(n_warps));
    }

    // Sums i and j over all warps, in a fixed order.
    __device__ __forceinline__ float2 totals(int i, int j) const {
        float2 total = {};
#pragma unroll 8
        for (int warp = 0; warp < n_warps; ++warp) {
            total.x += sums(warp)[i], total.y += sums(warp)[j];
        }
        return total;
    }
};

// The rows that a block takes: `wanted` in whole tiles, but fewer where that would pass `budget`,
// and less than a tile only if the GPU has no room for one. `row_bytes` covers all warps.
inline int rows_that_fit(int wanted, bool quantized, int row_bytes, int budget) {
    constexpr int kOtherBytes = 18 * 1024;  // scratch, sums and codebooks, at most
    const int tile = quantized ? kTileRows : 4;
    const int room = (int(current_gpu().shared_bytes) - kOtherBytes) / row_bytes;
    const int rows =
        std::min(round_up(wanted, tile), std::min(budget / row_bytes, room) / tile * tile);
    return std::max(rows, std::min(tile, room));
}

}  // namespace qn::cuda::gemv
