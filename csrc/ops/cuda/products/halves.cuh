// Weights and inputs on their way to the half-precision tensor cores.
#pragma once

#include "ops/cuda/float4.cuh"
#include "ops/cuda/products/formats.cuh"

namespace qn::cuda {

inline constexpr int kStep = kChunk / 2, kSlices = kStep / 16;

using Weights = uint32_t[kSlices][4];  // the left operands of a step

// A lane's share of a chunk of inputs: four from each half.
struct Halves {
    uint2 low, high;
    float unit;

    // Stretches the warp's chunk over the range of halves.
    __device__ __forceinline__ static Halves of(float4 low, float4 high) {
        constexpr float kRange = 16384;
        const auto top = [](float4 a) {
            return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w)));
        };
        const float own = fmaxf(fmaxf(top(low), top(high)), 1e-30f);
        const float largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)));
        const float factor = kRange * fast_reciprocal(largest);
        const float4 a = low * factor, b = high * factor;
        return {{pack_f16(a.x, a.y), pack_f16(a.z, a.w)},
                {pack_f16(b.x, b.y), pack_f16(b.z, b.w)},
                largest * (1 / kRange)};
    }
};

// Gives row r's registers the piece-th 8 floats of a step.
template <class F>
__device__ __forceinline__ void pack_floats(const float (&w)[8], float factor, int piece, int r,
                                            Weights& a) {
    if (!F::kTakesScale) factor = 1;
#pragma unroll
    for (int j = 0; j < 4; ++j)
        a[2 * piece + j / 2][j % 2 * 2 + r] = pack_f16(factor * w[2 * j], factor * w[2 * j + 1]);
}

// Decodes one group of row r into its registers. `factor` is the scale of its matrix.
template <class F>
__device__ __forceinline__ void decode(const uint8_t* chunk, int quarter, int half,
                                       const Codebooks* books, float factor, int r, Weights& a) {
    if constexpr (F::kQuantized) {
        Group group = F::decode(chunk, quarter, half, books);
        if constexpr (F::kTakesScale) group.scale[0] *= factor, group.scale[1] *= factor;
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i) {
            // A byte under 0x64 is the half 1024 + byte.
            const uint32_t biased = __byte_perm(0x64, group.q[i / 2], i % 2 ? 0x0706 : 0x0504);
            const float gain = half ? F::kSecondGain : 1;
            const __half2 q = __hfma2(bit_cast<__half2>(biased), __float2half2_rn(1 / gain),
                                      __float2half2_rn(-1024 / gain - F::kZero));
            const int part = 2 * i / F::kScaled;
            const __half2 both = __floats2half2_rn(group.scale[part], -group.min[part]);
            const __half2 scale = __half2half2(both.x);
            a[i / 2][i % 2 * 2 + r] = bit_cast<uint32_t>(
                F::kHasMin ? __hfma2(q, scale, __half2half2(both.y)) : __hmul2(q, scale));
        }
    } else {
#pragma unroll
        for (int i = 0; i < kSlices; i += 2) {
            float w[8];
            F::load(chunk + (quarter * kQuarter + 32 * half + 4 * i) * F::kBytes, w);
            pack_floats<F>(w, factor, i / 2, r, a);
        }
    }
}

// Starts to copy the 16-byte units that hold a chunk of one row, `span` bytes of them. The four
// lanes that decode a row also copy it, so no warp waits for another.
template <int kMaxSpan>
__device__ __forceinline__ void stage_chunk(uint8_t* to, const uint8_t* chunk, int own_offset,
                                            int span) {
    // The lanes' 64 bytes start on a sector, or L2 would send many sectors twice.
    const int first = own_offset - int(uintptr_t(chunk) & 16);
    const auto* from = reinterpret_cast<const uint8_t*>(uintptr_t(chunk) / 32 * 32) + own_offset;
#pragma unroll
    for (int i = 0; i < kMaxSpan + 16; i += 64) {
        const bool inside = (i > 0 || first >= 0) && (i + 48 < span || first < span - i);
        cp_async_weights(to + first + i, from + i, inside);
    }
}

}  // namespace qn::cuda
