// Weights on their way to the half-precision tensor cores: through shared memory, into operands.
#pragma once

#include "ops/cuda/products/formats.cuh"

namespace qn::cuda {

inline constexpr int kStep = kChunk / 2, kSlices = kStep / 16;

using Weights = uint32_t[kSlices][4];  // the left operands of a step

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
#pragma unroll
            for (int j = 0; j < 4; ++j)
                a[i + j / 2][j % 2 * 2 + r] = pack_f16(w[2 * j], w[2 * j + 1]);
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
