// Products of quantised weights, in integers.
#pragma once

#include "ops/cpu/products/panel.h"
#include "ops/cpu/products/scheme.h"

namespace qn::cpu::QN_ISA {

template <class S>
struct IntegerMethod {
    using Span = typename S::Span;
    static constexpr int kWidth = kSpan;
    static constexpr size_t kSpanBytes = sizeof(Span);
    static constexpr auto encode = encode_span<S>;

    struct Strip {
        Ints values[kSpan / 4];
        Ints multipliers[S::kSpanScale ? S::kRuns : 1];
        Floats scales[S::kSpanScale ? 1 : S::kRuns];
        Floats mins[S::kMins ? S::kMins : 1];
    };

    static size_t offset(int column, size_t span_stride) { return column / kSpan * span_stride; }

    template <int kTokens>
    static QN_INLINE void sum_run(const Strip* panel, const Span* const (&x)[kTokens], size_t run,
                                  Ints (&sums)[kTokens][kStrips]) {
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
            sums[t][0] = sums[t][1] = splat_ints(S::kZero ? x[t]->starts[run] : 0);
        }
        QN_UNROLL
        for (int i = 0; i < S::kRun / 4; ++i) {
            const size_t at = run * (S::kRun / 4) + i;
            const Ints w[kStrips] = {panel[0].values[at], panel[1].values[at]};
            QN_UNROLL
            for (int t = 0; t < kTokens; ++t) {
                const Quad quad = load_quad(x[t]->values + run * S::kRun + i / 4 * 16);
                QN_UNROLL
                for (int s = 0; s < kStrips; ++s) {
                    sums[t][s] = S::kWide ? dot(sums[t][s], w[s], quad, i % 4)
                                          : dot_short(sums[t][s], w[s], quad, i % 4);
                }
            }
        }
    }

    template <int kTokens>
    static QN_INLINE void add_totals(const Strip* panel, const Span* const (&x)[kTokens],
                                     const Total (&totals)[kTokens][kStrips], Sums* sums) {
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
            Sums sum;
            QN_UNROLL
            for (int s = 0; s < kStrips; ++s) {
                const Floats scale = panel[s].scales[0] * splat(x[t]->scales[0]);
                sum[s] = fma(to_floats(totals[t][s]), scale, sums[t][s]);
            }
            QN_UNROLL
            for (int i = 0; i < S::kMins; ++i) {
                sum[0] = fnma(panel[0].mins[i], splat(x[t]->sums[i]), sum[0]);
                sum[1] = fnma(panel[1].mins[i], splat(x[t]->sums[i]), sum[1]);
            }
            sums[t][0] = sum[0];
            sums[t][1] = sum[1];
        }
    }

    template <int kTokens>
    static QN_NOINLINE void multiply(const Strip* panel, const Tile& tile, Prefetcher& prefetcher) {
        Prefetcher ahead = prefetcher;
        Sums* const all = tile.sums;
        const Span* x[kTokens];
        Total totals[kTokens][kStrips];
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
            x[t] = reinterpret_cast<const Span*>(tile.tokens[t].x + tile.offset);
            totals[t][0] = totals[t][1] = no_total();
        }
        const size_t n_runs = tile.width / S::kRun;
        for (size_t run = 0; run < n_runs; ++run) {
            if (run * S::kRun % 32 == 0) ahead.advance<kTileLines>();
            Ints sums[kTokens][kStrips];
            sum_run(panel, x, run, sums);
            QN_UNROLL
            for (int i = 0; i < kTokens * kStrips; ++i) {
                const int t = i % kTokens, s = i / kTokens;
                if constexpr (S::kSpanScale) {
                    totals[t][s] = add_scaled(totals[t][s], sums[t][s], panel[s].multipliers[run]);
                } else {
                    const Floats sum = to_floats(S::kWide ? sums[t][s] : widen(sums[t][s]));
                    all[t][s] =
                        fma(sum, panel[s].scales[run] * splat(x[t]->scales[run]), all[t][s]);
                }
            }
        }
        if constexpr (S::kSpanScale) add_totals(panel, x, totals, all);
        prefetcher = ahead;
    }
};

// A Format describes blocks of kBlock weights in kBytes. A weight is
//   scale * group_scale * (value - kZero) - min
// where value is from 0 to kLargest, and group_scale, an integer, and min belong to each kGroup
// weights. Format::unpack(blocks, codebooks, out) hands those to the methods below, scale first.
template <class Format>
class IntegerUnpacker {
    static constexpr bool kFullByte = Format::kLargest > 127;
    static constexpr bool kWide = kFullByte && kShortSums, kFlip = kFullByte && kSignedWeights;
    static constexpr int kReach = Format::kLargest - Format::kZero > Format::kZero
                                      ? Format::kLargest - Format::kZero
                                      : Format::kZero;
    // Each half of a short sum gets half of a run's products.
    static constexpr bool fits(int run) { return !kShortSums || run / 2 * kReach * 127 < 32768; }
    static_assert(kWide || fits(16));

    using S = Scheme<fits(Format::kGroup) ? Format::kGroup : 16, Format::kBlock == kSpan && !kWide,
                     kFlip ? 0 : Format::kZero, Format::kHasMins ? Format::kGroup : 0, kWide>;

public:
    using Method = IntegerMethod<S>;

    static constexpr size_t size(int n) { return size_t(n / Format::kBlock) * Format::kBytes; }

    static QN_NOINLINE void unpack(Blocks blocks, int width, const Codebooks& codebooks,
                                   typename Method::Strip& strip, Prefetcher& ahead) {
        IntegerUnpacker out(strip, ahead);
        if constexpr (Format::kBlock == kSpan) {
            Format::unpack(blocks, codebooks, out);
        } else {
            for (; out.first_ < size_t(width); out.first_ += Format::kBlock) {
                Format::unpack(blocks, codebooks, out);
                blocks.first += Format::kBytes;
            }
        }
        ahead = out.ahead_;
    }

    QN_INLINE void scale(Floats scale) {
        scale_ = scale;
        if constexpr (S::kSpanScale) strip_.scales[0] = scale;
        if constexpr (Format::kBlock == Format::kGroup) set_runs(strip_.scales, 0, scale);
    }

    QN_INLINE void group_scale(int group, Ints factor) {
        if constexpr (S::kSpanScale) {
            set_runs(strip_.multipliers, group, to_multiplier(factor));
        } else {
            set_runs(strip_.scales, group, scale_ * to_floats(factor));
        }
    }

    QN_INLINE void min(int group, Floats min) { strip_.mins[group] = min; }

    // Sixteen values, from the block's `first` on.
    QN_INLINE void values(int first, const Columns& c) {
        if (first % 32 == 0) ahead_.advance<strip_lines(size(kSpan))>();
        QN_UNROLL
        for (int i = 0; i < 4; ++i) {
            strip_.values[(first_ + first) / 4 + i] = kFlip ? c.at[i] ^ bytes(0x80) : c.at[i];
        }
    }

private:
    QN_INLINE IntegerUnpacker(typename Method::Strip& strip, Prefetcher ahead)
        : strip_(strip), ahead_(ahead) {}

    template <class Vector>
    QN_INLINE void set_runs(Vector* runs, int group, Vector x) {
        for (int i = 0; i < Format::kGroup / S::kRun; ++i) {
            runs[(first_ + group * Format::kGroup) / S::kRun + i] = x;
        }
    }

    typename Method::Strip& strip_;
    Prefetcher ahead_;
    size_t first_ = 0;  // the block's first column in the strip
    Floats scale_ = zero();
};

}  // namespace qn::cpu::QN_ISA
