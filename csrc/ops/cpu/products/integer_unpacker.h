// Joins a quantised format to the integer products.
//
// A Format describes blocks of kBlock weights in kBytes. A weight is
//   scale * group_scale * (value - kZero) - min
// where value is from 0 to kLargest, and group_scale, an integer, and min belong to each kGroup
// weights. Format::unpack(blocks, codebooks, out) hands those to an Out, the scale first.
#pragma once

#include <type_traits>

#include "ops/cpu/products/integer_method.h"
#include "ops/cpu/products/lone_token.h"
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
    static_assert(kWide || fits(16));

    using S = std::conditional_t<
        kWide, WideScheme<Format::kZero>,
        Scheme<fits(Format::kGroup) ? Format::kGroup : 16, Format::kBlock == kSpan,
               kFlip ? 0 : Format::kZero, Format::kHasMins ? Format::kGroup : 0>>;

public:
    using Method = IntegerMethod<S>;

    static constexpr size_t size(int n) { return size_t(n / Format::kBlock) * Format::kBytes; }

    static QN_NOINLINE void unpack(Blocks blocks, int width, const Codebooks& codebooks,
                                   typename Method::Strip& strip, Prefetcher ahead) {
        unpack_to(strip, blocks, width, codebooks, [&](size_t) { ahead.advance(); });
    }

    static QN_NOINLINE Floats multiply_strip(const Product& p, Blocks blocks, const Ahead& next) {
        Floats result = zero();
        for (int span = 0; span * kSpan < p.n_in; ++span, blocks.first += size(kSpan)) {
            const int left = p.n_in - span * kSpan, width = left < kSpan ? left : kSpan;
            typename Method::Passing passing;
            passing.x =
                reinterpret_cast<const typename S::Span*>(p.tokens->x + span * p.span_stride);
            LanePrefetcher ahead = next.during(span);
            unpack_to(passing, blocks, width, *p.codebooks, [&](size_t eighth) {
                for (size_t lane = eighth * kLanes / 8; lane < (eighth + 1) * kLanes / 8; ++lane) {
                    ahead.advance<size(kSpan)>();
                }
            });
            result = passing.add_to(result, width);
        }
        return result;
    }

private:
    template <class Target, class Pace>
    struct Out {
        Target& target;
        Pace pace;
        size_t first_column;  // of the block, in the strip
        Floats block_scale;

        QN_INLINE void scale(Floats scale) {
            block_scale = scale;
            if constexpr (S::kSpanScale) target.scales[0] = scale;
            if constexpr (Format::kBlock == Format::kGroup) set_runs(target.scales, 0, scale);
        }

        QN_INLINE void group_scale(int group, Ints factor) {
            if constexpr (S::kSpanScale) {
                set_runs(target.multipliers, group, to_multiplier(factor));
            } else {
                set_runs(target.scales, group, block_scale * to_floats(factor));
            }
        }

        QN_INLINE void min(int group, Floats min) { target.mins[group] = min; }

        // Sixteen values, from the block's `first` on. A group's halves come in order.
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
    static QN_INLINE void unpack_to(Target& target, Blocks blocks, int width,
                                    const Codebooks& codebooks, Pace pace) {
        const size_t n_blocks = Format::kBlock == kSpan ? 1 : size_t(width) / Format::kBlock;
        QN_NO_UNROLL
        for (size_t i = 0; i < n_blocks; ++i, blocks.first += Format::kBytes) {
            Out<Target, Pace> out{target, pace, i * Format::kBlock, zero()};
            Format::unpack(blocks, codebooks, out);
        }
    }
};

}  // namespace qn::cpu::QN_ISA
