// Products of many consecutive tokens on AMX. Weights and activations are rounded to bfloat16,
// which errs less than activations in bytes do, and lets sums stay in the tiles across scales.
#pragma once

#include "ops/cpu/products/panel.h"
#include "ops/cpu/simd/amx.h"

namespace qn::cpu::avx512 {

// The upper half of each lane is the nearest bfloat16.
QN_INLINE __m512i round_to_bf16(Floats x) {
    return _mm512_add_epi32(as_ints(x).v, _mm512_set1_epi32(0x8000));
}

struct AmxMethod {
    static constexpr int kWidth = kSpan, kTileTokens = kMaxTokens;
    // More than it costs, as multiply() prefetches in one burst.
    static constexpr int kStripCost = 4 * kMaxTokens;
    // The extra line spreads a tile's rows over the cache's sets.
    static constexpr size_t kSpanBytes = kSpan * 2 + kCacheLine;
    using Strip = Ints[kSpan / 2];

    static_assert(kMaxTokens % kTileRows == 0 && kTileRows <= kSpareTokens);

    static void encode(const float* x, int n, char* span) {
        for (int i = 0; i < n; i += kLanes) {
            const Ints halves = Ints{round_to_bf16(load(x + i))} >> 16;
            _mm256_storeu_si256(reinterpret_cast<__m256i*>(span + 2 * i),
                                _mm512_cvtepi32_epi16(halves.v));
        }
    }

    static size_t offset(int column, size_t span_stride) { return column / kSpan * span_stride; }

    // A last tile that is partly empty reads beyond the tokens, into sums that nothing uses.
    static QN_NOINLINE void multiply(const Strip* panel, const Tile& tile, Prefetcher ahead) {
        for (int t = 0; t < tile.n_tokens; t += 2 * kTileRows) {
            const char* x = tile.tokens[t].x + tile.offset;
            if (tile.n_tokens - t > kTileRows) {
                multiply_block<true>(panel, x, tile.width, tile.sums + t);
            } else {
                multiply_block<false>(panel, x, tile.width, tile.sums + t);
            }
            for (int i = 0; t == 0 && i < tile.width; i += 32) ahead.advance();
        }
    }

private:
    // Tiles 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 the strips.
    template <bool kTwoTiles>
    static QN_INLINE void multiply_block(const Strip* panel, const char* x, int width, Sums* sums) {
        load_tile<0>(&sums[0][0], sizeof(Sums));
        load_tile<1>(&sums[0][1], sizeof(Sums));
        if (kTwoTiles) load_tile<2>(&sums[kTileRows][0], sizeof(Sums));
        if (kTwoTiles) load_tile<3>(&sums[kTileRows][1], sizeof(Sums));
        for (int column = 0; column < width; column += 32) {
            stream_tile<4>(x + 2 * column, kSpanBytes);
            load_tile<6>(&panel[0][column / 2], kTileRowBytes);
            multiply_tiles<0, 4, 6>();
            load_tile<7>(&panel[1][column / 2], kTileRowBytes);
            multiply_tiles<1, 4, 7>();
            if (!kTwoTiles) continue;
            stream_tile<5>(x + kTileRows * kSpanBytes + 2 * column, kSpanBytes);
            multiply_tiles<2, 5, 6>();
            multiply_tiles<3, 5, 7>();
        }
        store_tile<0>(&sums[0][0], sizeof(Sums));
        store_tile<1>(&sums[0][1], sizeof(Sums));
        if (kTwoTiles) store_tile<2>(&sums[kTileRows][0], sizeof(Sums));
        if (kTwoTiles) store_tile<3>(&sums[kTileRows][1], sizeof(Sums));
    }
};

// Dequantises a Format (see integer_unpacker.h).
template <class Format>
class AmxUnpacker {
public:
    using Method = AmxMethod;

    static constexpr size_t size(int n) { return size_t(n / Format::kBlock) * Format::kBytes; }

    static QN_NOINLINE void unpack(Blocks blocks, int width, const Codebooks& codebooks,
                                   Ints* strip, Prefetcher ahead) {
        QN_NO_UNROLL
        for (int first = 0; first < width;
             first += Format::kBlock, blocks.first += Format::kBytes) {
            Out out(strip + first / 2, ahead);
            Format::unpack(blocks, codebooks, out);
        }
    }

private:
    class Out {
    public:
        QN_INLINE Out(Ints* pairs, Prefetcher& ahead) : pairs_(pairs), ahead_(ahead) {}

        QN_INLINE void scale(Floats scale) { block_scale_ = scales_[0] = scale; }
        QN_INLINE void group_scale(int group, Ints factor) {
            scales_[group] = block_scale_ * to_floats(factor);
        }
        QN_INLINE void group_scale(int group, Floats scale) { scales_[group] = scale; }
        QN_INLINE void min(int group, Floats min) { mins_[group] = min; }

        QN_INLINE void values(int first, const Columns& c) {
            if (first % 32 == 0) ahead_.advance();
            const int group = first / Format::kGroup;
            const Floats scale = scales_[group], min = Format::kHasMins ? mins_[group] : zero();
            const Floats shift = fnma(scale, splat(kBase + Format::kZero), zero() - min);
            QN_UNROLL
            for (int i = 0; i < 8; ++i) {
                const auto weight = [&](int byte) {
                    return round_to_bf16(fma(plus_base(c.at[i / 2], byte), scale, shift));
                };
                pairs_[first / 2 + i].v =
                    _mm512_mask_shuffle_epi8(weight(i % 2 * 2 + 1), 0x3333333333333333,
                                             weight(i % 2 * 2), lane_order(0x0302).v);
            }
        }

    private:
        static constexpr int kGroups = Format::kBlock / Format::kGroup;
        // One shuffle converts a value: it lands in the whole-number bits of this float.
        static constexpr int kByte = Format::kLargest < 128 ? 2 : 1,
                             kBase = kByte == 2 ? 128 : 32768;

        static QN_INLINE Floats plus_base(Ints x, int byte) {
            return as_floats(
                {_mm512_mask_shuffle_epi8(as_ints(splat(kBase)).v, 0x1111111111111111 << kByte, x.v,
                                          lane_order(0x01010101 * byte).v)});
        }

        Ints* pairs_;
        Prefetcher& ahead_;
        Floats block_scale_, scales_[kGroups], mins_[kGroups];
    };
};

// bfloat16 weights only have to be transposed.
struct AmxBf16Unpacker {
    using Method = AmxMethod;

    static constexpr size_t size(int n) { return size_t(n) * 2; }

    static QN_NOINLINE void unpack(Blocks blocks, int width, const Codebooks&, Ints* strip,
                                   Prefetcher ahead) {
        for (int column = 0; column < width; column += 8) {
            if (column % 32 == 0) ahead.advance();
            const Columns c = blocks[2 * column];
            for (int i = 0; i < 4; ++i) strip[column / 2 + i] = c.at[i];
        }
    }
};

}  // namespace qn::cpu::avx512
