// Products of floating-point weights, in float32 throughout.
#pragma once

#include "ops/cpu/products/few_tokens.h"

namespace qn::cpu::QN_ISA {

struct FloatMethod {
    static constexpr int kWidth = 64, kTileTokens = 5, kStripCost = 2;
    static constexpr size_t kSpanBytes = kSpan * sizeof(float);
    using Strip = Floats[kWidth];

    static void encode(const float* x, int n, char* span) {
        std::memcpy(span, x, n * sizeof(float));
    }

    static size_t offset(size_t column, size_t span_stride) {
        return column / kSpan * span_stride + column % kSpan * sizeof(float);
    }

    static QN_INLINE void multiply(const Strip* panel, const Tile& tile, Prefetcher ahead) {
        by_token_count<FloatMethod>(panel, tile, ahead);
    }

    template <int kTokens>
    static QN_NOINLINE void multiply_tile(const Strip* panel, const Tile& tile, Prefetcher ahead) {
        const float* x[kTokens];
        Sums sums[kTokens];
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
            x[t] = reinterpret_cast<const float*>(tile.tokens[t].x + tile.offset);
            sums[t][0] = sums[t][1] = zero();
        }
        for (int first = 0; first < tile.width; first += 32) {
            ahead.advance();
            for (int column = first; column < first + 32; ++column) {
                QN_UNROLL
                for (int t = 0; t < kTokens; ++t) {
                    sums[t][0] = fma(panel[0][column], splat(x[t][column]), sums[t][0]);
                    sums[t][1] = fma(panel[1][column], splat(x[t][column]), sums[t][1]);
                }
            }
        }
        Sums* all = tile.sums;
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
            all[t][0] = all[t][0] + sums[t][0];
            all[t][1] = all[t][1] + sums[t][1];
        }
    }
};

struct F32 {
    static constexpr int kBytes = 4;
    static QN_INLINE Floats load(const char* from) { return as_floats(load_ints(from)); }
    static QN_INLINE Floats value(Ints lane, int) { return as_floats(lane); }
};

struct F16 {
    static constexpr int kBytes = 2;
    static QN_INLINE Floats load(const char* from) { return load_f16(from); }
    static QN_INLINE Floats value(Ints lane, int i) { return halves_to_floats(lane >> 16 * i); }
};

struct BF16 {
    static constexpr int kBytes = 2;
    static QN_INLINE Floats load(const char* from) { return load_bf16(from); }
    static QN_INLINE Floats value(Ints lane, int i) {
        return as_floats(i == 0 ? lane << 16 : lane & splat_ints(0xffff0000));
    }
};

template <class Format>
struct FloatUnpacker {
    using Method = FloatMethod;
    static constexpr auto encode = Method::encode;
    static constexpr int kFewTokens = 1;

    static constexpr size_t size(int n) { return size_t(n) * Format::kBytes; }

    static QN_NOINLINE void unpack(Blocks blocks, int width, const Codebooks&, Floats* strip,
                                   Prefetcher ahead) {
        constexpr int kPerLane = 4 / Format::kBytes;
        for (int first = 0; first < width; first += 32) {
            ahead.advance();
            for (int column = first; column < first + 32; column += 4 * kPerLane) {
                const Columns c = blocks[column * Format::kBytes];
                QN_UNROLL
                for (int i = 0; i < 4 * kPerLane; ++i) {
                    strip[column + i] = Format::value(c.at[i / kPerLane], i % kPerLane);
                }
            }
        }
    }

    // With nothing to decode, plain dot products are the cheapest.
    static void multiply_strip(const Product& p, Blocks blocks, const Ahead& next,
                               Floats (&results)[1]) {
        Floats sums[kLanes] = {};
        for (int column = 0; column < p.n_in; column += kWidthUnit) {
            const auto* x =
                reinterpret_cast<const float*>(p.tokens->x + Method::offset(column, p.span_stride));
            LanePrefetcher ahead = next.during(column / kSpan);
            ahead.at += size(column % kSpan);
            QN_UNROLL
            for (int l = 0; l < kLanes; ++l) {
                const char* row = blocks.first + l * blocks.stride + size(column);
                ahead.advance<size(kWidthUnit)>();
                QN_UNROLL
                for (int i = 0; i < kWidthUnit; i += kLanes) {
                    sums[l] = fma(Format::load(row + size(i)), load(x + i), sums[l]);
                }
            }
        }
        transpose(sums);
        for (int l = 1; l < kLanes; ++l) sums[0] = sums[0] + sums[l];
        results[0] = sums[0];
    }
};

}  // namespace qn::cpu::QN_ISA
