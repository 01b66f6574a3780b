// Joins a quantised format to the integer products.
//
// A Format describes blocks of kBlock weights in kBytes. A weight is
//   scale * group_scale * (value - kZero) - min
// where value is from 0 to kLargest, and group_scale, an integer, and min belong to each kGroup
// weights. Format::unpack(blocks, codebooks, out) hands those to an Out: the values after their
// scales and min, and in order (but see kHalves).
#pragma once

#include <type_traits>

#include "ops/cpu/products/few_tokens.h"
#include "ops/cpu/products/integer_method.h"
#include "ops/cpu/products/wide_scheme.h"

namespace qn::cpu::QN_ISA {

template <class Format>
class IntegerUnpacker {
    static constexpr bool kFullByte = Format::kLargest > 127;
    static constexpr bool kWide = kFullByte && kShortSums, kFlip = kFullByte && kSignedWeights;
    static constexpr int kAbove = Format::kLargest - Format::kZero;
    static constexpr int kReach = kAbove > Format::kZero ? kAbove : Format::kZero;
    // Each half of a short sum gets half of a run's products.
    static constexpr bool fits(int run) { return !kShortSums || run / 2 * kReach * 127 < 32768; }
    static constexpr int kRun = fits(Format::kGroup) ? Format::kGroup : fits(16) ? 16 : 8;
    static_assert(kWide || fits(kRun));
    static constexpr int kZero = kFlip ? 0 : Format::kZero;

    using S = std::conditional_t<
        kWide, WideScheme,
        Scheme<kRun, Format::kBlock == kSpan, kZero != 0, Format::kHasMins ? Format::kGroup : 0>>;
    using Scales = typename IntegerMethod<S>::Scales;

public:
    using Method = IntegerMethod<S>;
    static constexpr auto encode = S::template encode<kZero>;
    // With narrower vectors, or below four bits, a panel is as fast.
    static constexpr int kFewTokens =
        kLanes == 16 && !kShortSums && 8 * Format::kBytes >= 4 * Format::kBlock ? 4 : 1;

    static constexpr size_t size(int n) { return size_t(n / Format::kBlock) * Format::kBytes; }

    static QN_NOINLINE void unpack(Blocks blocks, int width, const Codebooks& codebooks,
                                   typename Method::Strip& strip, Prefetcher ahead) {
        unpack_to(strip, strip, blocks, width, codebooks, [&](size_t) { ahead.advance(); });
    }

    template <int kTokens>
    static QN_NOINLINE void multiply_strip(const Product& p, Blocks blocks, const Ahead& next,
                                           Floats (&results)[kTokens]) {
        Scales scales;
        typename Method::template Passing<kTokens> passing{scales};
        const char* tokens[kTokens];
        for (int t = 0; t < kTokens; ++t)
            tokens[t] = p.tokens[t < p.n_tokens ? t : p.n_tokens - 1].x;
        for (int span = 0; span * kSpan < p.n_in; ++span, blocks.first += size(kSpan)) {
            const int left = p.n_in - span * kSpan, width = left < kSpan ? left : kSpan;
            QN_UNROLL
            for (int t = 0; t < kTokens; ++t) {
                passing.x[t] =
                    reinterpret_cast<const typename S::Span*>(tokens[t] + span * p.span_stride);
                passing.totals[t] = no_total();
            }
            LanePrefetcher ahead = next.during(span);
            unpack_to(passing, scales, blocks, width, *p.codebooks, [&](size_t eighth) {
                for (size_t lane = eighth * kLanes / 8; lane < (eighth + 1) * kLanes / 8; ++lane) {
                    ahead.advance<size(kSpan)>();
                }
            });
            if constexpr (S::kSpanScale) passing.end_span();
        }
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) results[t] = passing.results[t];
    }

private:
    template <class Target, class Pace>
    struct Out {
        Target& target;
        Scales& to;
        Pace pace;
        size_t first_column;  // of the block, in the strip
        Floats block_scale;

        QN_INLINE void scale(Floats scale) {
            block_scale = scale;
            if constexpr (S::kSpanScale) to.scales[0] = scale;
            if constexpr (Format::kBlock == Format::kGroup) set_runs(to.scales, 0, scale);
        }

        QN_INLINE void group_scale(int group, Ints factor) {
            if constexpr (S::kSpanScale) {
                set_runs(to.multipliers, group, to_multiplier(factor));
            } else {
                set_runs(to.scales, group, block_scale * to_floats(factor));
            }
        }

        // For a format without a block's scale.
        QN_INLINE void group_scale(int group, Floats scale) { set_runs(to.scales, group, scale); }

        QN_INLINE void min(int group, Floats min) {
            to.mins[first_column / Format::kGroup + group] = min;
        }

        // Sixteen values, from the block's `first` on.
        QN_INLINE void values(int first, const Columns& c) {
            if (first % 32 == 0) pace((first_column + first) / 32);
            const auto flip = [](Ints x) { return x ^ bytes(0x80); };
            target.take(first_column + first, kFlip ? c.map(flip) : c);
        }

        template <class Vector>
        QN_INLINE void set_runs(Vector* runs, int group, Vector x) {
            for (int i = 0; i < Format::kGroup / S::kRun; ++i) {
                runs[(first_column + group * Format::kGroup) / S::kRun + i] = x;
            }
        }
    };

    // pace(i) is called once for the i-th 32 columns.
    template <class Target, class Pace>
    static QN_INLINE void unpack_to(Target& target, Scales& scales, Blocks blocks, int width,
                                    const Codebooks& codebooks, Pace pace) {
        const size_t n_blocks = Format::kBlock == kSpan ? 1 : size_t(width) / Format::kBlock;
        QN_NO_UNROLL
        for (size_t i = 0; i < n_blocks; ++i, blocks.first += Format::kBytes) {
            Out<Target, Pace> out{target, scales, pace, i * Format::kBlock, zero()};
            Format::unpack(blocks, codebooks, out);
        }
    }
};

}  // namespace qn::cpu::QN_ISA
