// How activations are rounded to bytes for a family of quantised weights, and how they meet them.
#pragma once

#include "ops/cpu/ints.h"
#include "ops/cpu/products/product.h"

namespace qn::cpu::QN_ISA {

// The smallest peak that an encoder divides by.
inline constexpr float kTinyPeak = 1e-30f;

// x, or if it is shorter than `padded`, a copy there with zeros behind it.
template <int kSize>
QN_INLINE const float* zero_padded(const float* x, int n, float (&padded)[kSize]) {
    if (n == kSize) return x;
    for (int i = 0; i < kSize; ++i) padded[i] = i < n ? x[i] : 0;
    return padded;
}

QN_INLINE Floats magnitude(Floats x) { return max(x, zero() - x); }

// Formats with the same scheme share their multiplying code, and with the same zero point their
// activations too.
template <int kRunWidth, bool kHasSpanScale, bool kHasZeroPoint, int kMinWidth>
struct Scheme {
    // The products of a run are summed before any scale is applied.
    static constexpr int kRun = kRunWidth, kRuns = kSpan / kRun;
    // The span has one float scale and its runs integer ones, or else each run has a float scale.
    static constexpr bool kSpanScale = kHasSpanScale;
    // A run's sums start at minus the zero point times its activations', so weights can be
    // unsigned.
    static constexpr bool kStarts = kHasZeroPoint;
    // The weights have kMins minimums in a span, each of which multiplies a sum of activations.
    static constexpr int kMins = kMinWidth ? kSpan / kMinWidth : 0;
    // Vectors of weights that add() takes.
    static constexpr int kStep = 1;
    // Tokens that are multiplied at once: their sums and the operands fill AVX2's registers.
    static constexpr int kTileTokens = 5;

    static_assert(kMins == 0 || kSpanScale || kMins == kRuns);

    struct Span {
        int8_t values[kSpan];
        uint32_t starts[kStarts ? kRuns : 1];
        float sums[kMins ? kMins : 1];
        float scales[kSpanScale ? 1 : kRuns];
    };

    // Adds the products with the i-th four of the 16 activations from `first` on.
    template <int kCount>
    static QN_INLINE void add(Ints (&sums)[kCount], const Ints (&w)[kStep][kCount], const Span& x,
                              size_t first, int i) {
        dot_short(sums, w[0], load_quad(x.values + first), i);
    }

    static QN_INLINE Ints whole(Ints sum) { return widen(sum); }

    template <int kZero>
    static void encode(const float* x, int n, char* to) {
        float padded[kSpan];
        Span& span = *reinterpret_cast<Span*>(to);
        round_values(zero_padded(x, n, padded), span);

        int32_t sums[2 * kPieces];
        if constexpr (kMins > 0) {
            sum_values<kMinWidth>(span.values, 0x01010101, sums);
            for (int i = 0; i < kMins; ++i)
                span.sums[i] = float(sums[i]) * span.scales[kSpanScale ? 0 : i];
        }
        if constexpr (kZero > 0 && kShortSums) {
            int32_t upper[2 * kPieces];
            sum_values<kRun>(span.values, 0x00000101, sums);
            sum_values<kRun>(span.values, 0x01010000, upper);
            for (int i = 0; i < kRuns; ++i) {
                span.starts[i] = uint16_t(-kZero * sums[i]) | uint32_t(-kZero * upper[i]) << 16;
            }
        } else if constexpr (kZero > 0) {
            sum_values<kRun>(span.values, 0x01010101, sums);
            for (int i = 0; i < kRuns; ++i) span.starts[i] = uint32_t(-kZero * sums[i]);
        }
    }

private:
    // The encoder gives each lane one piece of a span, so that it too sums nothing across lanes.
    static constexpr int kPiece = 16, kPieces = kSpan / kPiece;

    static QN_INLINE Floats find_peaks(const float* x) {
        Floats peak = splat(kTinyPeak);
        for (int i = 0; i < kPiece; i += 4) {
            for (Ints value : columns(x + i, kPiece * sizeof(float)).at) {
                peak = max(peak, magnitude(as_floats(value)));
            }
        }
        return peak;
    }

    static QN_NOINLINE void round_values(const float* x, Span& span) {
        constexpr int kShared = (kSpanScale ? kSpan : kRun) / kPiece;
        float peaks[kPieces];
        for (int i = 0; i < kPieces; i += kLanes) store(peaks + i, find_peaks(x + i * kPiece));
        for (int first = 0; first < kPieces; first += kShared) {
            float peak = 0;
            for (int i = first; i < first + kShared; ++i) peak = peak > peaks[i] ? peak : peaks[i];
            span.scales[first / kShared] = peak * (1.0f / 127);
            const Floats inverse = splat(127 / peak);
            for (int at = first * kPiece; at < (first + kShared) * kPiece; at += kPiece) {
                Floats scaled[kPiece / kLanes];
                for (int i = 0; i < kPiece / kLanes; ++i) {
                    scaled[i] = load(x + at + i * kLanes) * inverse;
                }
                store_rounded(span.values + at, scaled);
            }
        }
    }

    // For each `kWidth` values, the sum of those that `mask` selects from every four.
    template <int kWidth>
    static QN_INLINE void sum_values(const int8_t* values, uint32_t mask,
                                     int32_t (&sums)[2 * kPieces]) {
        constexpr int kParts = kWidth < kPiece ? 2 : 1;
        int32_t halves[2][kPieces];
        for (int piece = 0; piece < kPieces; piece += kLanes) {
            const Columns c = columns(values + piece * kPiece, kPiece);
            for (int part = 0; part < kParts; ++part) {
                Ints sum = splat_ints(0);
                for (int i = 0; i < 4 / kParts; ++i)
                    sum = dot(sum, splat_ints(mask), c.at[2 * part + i]);
                store((kParts == 1 ? sums : halves[part]) + piece, sum);
            }
        }
        if constexpr (kParts == 2) {
            for (int i = 0; i < 2 * kPieces; ++i) sums[i] = halves[i % 2][i / 2];
        }
        if constexpr (kWidth == 2 * kPiece) {
            for (int i = 0; i < kPieces / 2; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
        }
    }
};

}  // namespace qn::cpu::QN_ISA
