// The product of one chunk of a tile's rows with a warp's inputs.
#pragma once

#include <type_traits>

#include "ops/cuda/products/formats.cuh"
#include "ops/cuda/products/vector/gemv.h"
#include "ops/cuda/products/vector/input.cuh"

namespace qn::cuda::gemv {

// Both kinds of tile work in three steps, so that a loop can overlap one tile's reduction, which is
// all latency, with the next one's products:
//   keep(x, scratch)       leaves a chunk of inputs in shared memory, and returns their unit
//   multiply(first, next)  gives this lane's Partials, from the chunks of its first two rows
//   reduce(partials)       gives the sum of row own_row(), in those lanes that have one

struct QuantizedRows {
    static constexpr int kRows = kTileRows;

    // Neighbouring rows of the tensor core come from different copies.
    __device__ __forceinline__ static int row(const Tiling& s, int which) {
        const int g = lane_index() / 4;
        if (s.copy_rows == 1) return g + 8 * which;
        return (g & ((1 << s.log_copies) - 1)) * s.copy_rows + (g >> s.log_copies) +
               which * s.copy_rows / 2;
    }

    __device__ __forceinline__ static int own_row(const Tiling& s) {
        return lane_index() % 4 < 2 ? row(s, lane_index() % 2) : -1;
    }
};

template <class F>
class QuantizedTile : public QuantizedRows {
public:
    using Partials = float2;

    __device__ __forceinline__ static float keep(const Values& x, uint8_t* scratch) {
        return at<Digits>(scratch).convert(x);
    }

    // `size` inputs remain from this chunk on.
    __device__ __forceinline__ QuantizedTile(const uint8_t* scratch, int size,
                                             const Codebooks* books)
        : x_(at<Digits>(scratch), lane_index()),
          quarter_(own_quarter<F>(lane_index(), size)),
          books_(books) {}

    __device__ __forceinline__ Partials multiply(const uint8_t* upper, const uint8_t* lower) const {
        float2 dot = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Group a = decode(upper, half), b = decode(lower, half);
            const float gain = half ? 1.f / F::kSecondGain : 1.f;
#pragma unroll
            for (int i = 0; i < Operand<F>::kParts / 2; ++i) {
                const int part = half * Operand<F>::kParts / 2 + i, sum = x_.sums[part];
                const int2 d = x_.dots(part, a.q, b.q, -F::kZero * sum);
                dot.x += gain * a.scale[i] * float(d.x), dot.y += gain * b.scale[i] * float(d.y);
                if constexpr (F::kHasMin)
                    dot.x -= a.min[i] * float(sum), dot.y -= b.min[i] * float(sum);
            }
        }
        return dot;
    }

    __device__ __forceinline__ static float reduce(const Partials& dot) {
        const float sum = fold(dot.x, dot.y, 1);
        return sum + __shfl_xor_sync(kAllLanes, sum, 2);
    }

private:
    __device__ __forceinline__ Group decode(const uint8_t* chunk, int half) const {
        if constexpr (F::kHasAcross) {
            return F::decode_across(chunk, quarter_, half);
        } else {
            return F::decode(chunk, quarter_, half, books_);
        }
    }

    const Operand<F> x_;
    const int quarter_;
    const Codebooks* const books_;
};

struct FloatRows {
    static constexpr int kRows = kFloatTileRows;

    __device__ __forceinline__ static int row(const Tiling&, int which) { return which; }

    __device__ __forceinline__ static int own_row(const Tiling&) {
        return lane_index() % 8 == 0 ? lane_index() / 8 : -1;
    }
};

template <class F>
class FloatTile : public FloatRows {
public:
    using Partials = float4;

    __device__ __forceinline__ static float keep(const Values& x, uint8_t* scratch) {
        x.store(&at<float>(scratch));
        return 1;
    }

    __device__ __forceinline__ FloatTile(const uint8_t* scratch, int size, const Codebooks*)
        : offset_(8 * lane_index() < size ? 8 * lane_index() * F::kBytes : 0) {
        format::F32::load(scratch + sizeof(x_) * lane_index(), x_);
    }

    __device__ __forceinline__ Partials multiply(const uint8_t* first, const uint8_t* next) const {
        float dots[kRows] = {};
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            float w[8];
            F::load(first + r * int(next - first) + offset_, w);
#pragma unroll
            for (int i = 0; i < 8; ++i) dots[r] += w[i] * x_[i];
        }
        return make_float4(dots[0], dots[1], dots[2], dots[3]);
    }

    __device__ __forceinline__ static float reduce(const Partials& dots) {
        return warp_sum<8>(fold(fold(dots.x, dots.z, 16), fold(dots.y, dots.w, 16), 8));
    }

private:
    float x_[8];
    const int offset_;
};

template <class F>
using TileOf = std::conditional_t<F::kQuantized, QuantizedTile<F>, FloatTile<F>>;

}  // namespace qn::cuda::gemv
