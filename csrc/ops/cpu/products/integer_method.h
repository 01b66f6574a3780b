// Products of quantised weights, in integers.
#pragma once

#include <atomic>

#include "ops/cpu/products/panel.h"
#include "ops/cpu/products/scheme.h"

namespace qn::cpu::QN_ISA {

template <class S>
struct IntegerMethod {
    using Span = typename S::Span;
    static constexpr int kWidth = kSpan, kTileTokens = S::kTileTokens, kStripCost = 1;
    static constexpr size_t kSpanBytes = sizeof(Span);

    static size_t offset(int column, size_t span_stride) { return column / kSpan * span_stride; }

    static QN_INLINE Ints start_run(const Span& x, size_t run) {
        return splat_ints(S::kStarts ? x.starts[run] : 0);
    }

    // What turns the sums of a strip's runs into results.
    struct Scales {
        Ints multipliers[S::kSpanScale ? S::kRuns : 1];
        Floats scales[S::kSpanScale ? 1 : S::kRuns];
        Floats mins[S::kMins ? S::kMins : 1];

        QN_INLINE void end_run(const Span& x, size_t run, Ints sum, Total& total,
                               Floats& result) const {
            if constexpr (S::kSpanScale) {
                total = add_scaled(total, sum, multipliers[run]);
            } else {
                const Floats scale = scales[run] * splat(x.scales[run]);
                result = fma(to_floats(S::whole(sum)), scale, result);
                if constexpr (S::kMins > 0) result = add_min(x, int(run), result);
            }
        }

        QN_INLINE Floats add_total(const Span& x, Total total, Floats result) const {
            return fma(to_floats(total), scales[0] * splat(x.scales[0]), result);
        }

        QN_INLINE Floats add_min(const Span& x, int i, Floats result) const {
            return fnma(mins[i], splat(x.sums[i]), result);
        }
    };

    // Keeps the unpacked values for any number of tokens.
    struct Strip : Scales {
        Ints values[kSpan / 4];

        QN_INLINE void take(size_t first, const Columns& c) {
            for (int i = 0; i < 4; ++i) values[first / 4 + i] = c.at[i];
        }
    };

    // Multiplies the values by a few tokens while they are still in registers.
    template <int kTokens>
    struct Passing {
        // Apart, as an array that a loop indexes would keep all else in memory too.
        Scales& scales;
        const Span* x[kTokens]{};
        Ints sums[kTokens][1]{};
        Total totals[kTokens]{};
        Floats results[kTokens]{};

        QN_INLINE void take(size_t first, const Columns& c) {
            QN_UNROLL
            for (int i = 0; i < 4; i += S::kStep) {
                const size_t column = first + 4 * i, run = column / S::kRun;
                Ints w[S::kStep][1];
                for (int j = 0; j < S::kStep; ++j) w[j][0] = c.at[i + j];
                QN_UNROLL
                for (int t = 0; t < kTokens; ++t) {
                    if (column % S::kRun == 0) sums[t][0] = start_run(*x[t], run);
                    S::add(sums[t], w, *x[t], first, i);
                    if ((column + 4 * S::kStep) % S::kRun == 0)
                        scales.end_run(*x[t], run, sums[t][0], totals[t], results[t]);
                }
            }
        }

        QN_INLINE void end_span() {
            QN_UNROLL
            for (int t = 0; t < kTokens; ++t)
                results[t] = scales.add_total(*x[t], totals[t], results[t]);
            QN_UNROLL
            for (int i = 0; i < S::kMins * kTokens; ++i) {
                const int t = i % kTokens;
                results[t] = scales.add_min(*x[t], i / kTokens, results[t]);
            }
        }
    };

    template <int kTokens>
    static QN_INLINE void sum_run(const Strip* panel, const Span* const (&x)[kTokens], size_t run,
                                  Ints (&sums)[kTokens][kStrips]) {
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) sums[t][0] = sums[t][1] = start_run(*x[t], run);
        QN_UNROLL
        for (int i = 0; i < S::kRun / 4; i += S::kStep) {
            Ints w[S::kStep][kStrips];
            each_sum<S::kStep>(
                [&](int j, int s) { w[j][s] = panel[s].values[run * (S::kRun / 4) + i + j]; });
            QN_UNROLL
            for (int t = 0; t < kTokens; ++t)
                S::add(sums[t], w, *x[t], run * S::kRun + i / 4 * 16, i % 4);
        }
    }

    template <int kTokens>
    static QN_INLINE void end_span(const Strip* panel, const Span* const (&x)[kTokens],
                                   const Total (&totals)[kTokens][kStrips], Sums* results) {
        Sums sums[kTokens];
        each_sum<kTokens>([&](int t, int s) {
            sums[t][s] = panel[s].add_total(*x[t], totals[t][s], results[t][s]);
        });
        QN_NO_UNROLL
        for (int i = 0; i < S::kMins; ++i) {
            each_sum<kTokens>(
                [&](int t, int s) { sums[t][s] = panel[s].add_min(*x[t], i, sums[t][s]); });
        }
        each_sum<kTokens>([&](int t, int s) { results[t][s] = sums[t][s]; });
    }

    static QN_INLINE void multiply(const Strip* panel, const Tile& tile, Prefetcher ahead) {
        by_token_count<IntegerMethod>(panel, tile, ahead);
    }

    template <int kTokens>
    static QN_NOINLINE void multiply_tile(const Strip* panel, const Tile& tile, Prefetcher ahead) {
        Sums* const results = tile.sums;
        const Span* x[kTokens];
        Total totals[kTokens][kStrips];
        QN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
            x[t] = reinterpret_cast<const Span*>(tile.tokens[t].x + tile.offset);
            totals[t][0] = totals[t][1] = no_total();
        }
        const size_t n_runs = size_t(S::kSpanScale ? kSpan : tile.width) / S::kRun;
        QN_NO_UNROLL
        for (size_t run = 0; run < n_runs; ++run) {
            if (run * S::kRun % 32 == 0) ahead.advance();
            Ints sums[kTokens][kStrips];
            // Results that the compiler kept in registers would displace the weights.
            if (!S::kSpanScale && kRegisters < 32)
                std::atomic_signal_fence(std::memory_order_seq_cst);
            sum_run(panel, x, run, sums);
            each_sum<kTokens>([&](int t, int s) {
                panel[s].end_run(*x[t], run, sums[t][s], totals[t][s], results[t][s]);
            });
        }
        if constexpr (S::kSpanScale) end_span(panel, x, totals, results);
    }
};

}  // namespace qn::cpu::QN_ISA
