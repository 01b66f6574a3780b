// How activations are rounded to bytes for a family of quantised weights.
#pragma once

#include "ops/cpu/ints.h"
#include "ops/cpu/products/product.h"

namespace qn::cpu::QN_ISA {

// Formats with the same scheme share their activations and their multiplying code.
template <int kRunWidth, bool kHasSpanScale, int kZeroPoint, int kMinWidth, bool kIsWide>
struct Scheme {
    // The products of a run are summed before any scale is applied.
    static constexpr int kRun = kRunWidth, kRuns = kSpan / kRun;
    // The span has one float scale and its runs integer ones, or else each run has a float scale.
    static constexpr bool kSpanScale = kHasSpanScale;
    // A run's sums start at -kZero times the sum of its activations, so weights can be unsigned.
    static constexpr int kZero = kZeroPoint;
    // The weights have kMins minimums in a span, each of which multiplies a sum of activations.
    static constexpr int kMins = kMinWidth ? kSpan / kMinWidth : 0;
    // Weights of eight bits, where pairs of products saturate. They cannot if no pair of
    // activations adds up to more than 128, so the scale allows for that.
    static constexpr bool kWide = kIsWide;

    static_assert(kMins == 0 || (kZero == 0 && kSpanScale));

    struct Span {
        int8_t values[kSpan];
        union {
            uint32_t starts[kRuns];
            float sums[kMins ? kMins : 1];
        };
        float scales[kSpanScale ? 1 : kRuns];
    };
};

// The encoder gives each lane one piece of a span, so that it too sums nothing across lanes.
inline constexpr int kPiece = 16, kPieces = kSpan / kPiece;

// The largest magnitude that rounding to bytes has to cover in each piece.
template <bool kWide>
QN_INLINE Floats find_peaks(const float* x) {
    Floats values[kPiece];
    QN_UNROLL
    for (int i = 0; i < kPiece; i += 4) {
        const Columns c = columns(x + i, kPiece * sizeof(float));
        for (int j = 0; j < 4; ++j) values[i + j] = as_floats(c.at[j]);
    }
    const auto size = [](Floats v) { return max(v, zero() - v); };
    Floats peak = splat(1e-30f);  // whose inverse is finite
    QN_UNROLL
    for (int i = 0; i < kPiece; i += 2) {
        const Floats larger = max(size(values[i]), size(values[i + 1]));
        peak = max(peak, kWide ? max(larger, size(values[i] + values[i + 1])) : larger);
    }
    if constexpr (!kWide) return peak;

    // Room for the pairs makes the steps coarser than ggml's, by 8% on Gaussian values. The best of
    // four steps wins that back. An error's low bits hold the level that caused it.
    Floats best = splat(kPiece);
    for (uint32_t level = 124; level < 128; ++level) {
        const Floats inverse = splat(float(level)) / peak;
        Floats error = splat(1e-6f);
        QN_UNROLL
        for (Floats value : values) {
            const Floats miss = fnma(value, inverse, nearest(value * inverse));
            error = fma(miss, miss, error);
        }
        best = min(as_floats((as_ints(error) & splat_ints(~0xffu)) | splat_ints(level)), best);
    }
    return peak * splat(127) / to_floats(byte_of(as_ints(best), 0) | splat_ints(124));
}

// For each `kWidth` values, the sum of those that `mask` selects from every four.
template <int kWidth>
QN_INLINE void sum_values(const int8_t* values, uint32_t mask, int32_t (&sums)[kPieces]) {
    for (int piece = 0; piece < kPieces; piece += kLanes) {
        Ints sum = splat_ints(0);
        for (Ints four : columns(values + piece * kPiece, kPiece).at) {
            sum = dot(sum, splat_ints(mask), four);
        }
        store(sums + piece, sum);
    }
    if constexpr (kWidth == 2 * kPiece) {
        for (int i = 0; i < kPieces / 2; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
    }
}

template <class S>
QN_INLINE void round_values(const float* x, typename S::Span& span) {
    constexpr int kShared = (S::kSpanScale ? kSpan : S::kRun) / kPiece;
    float peaks[kPieces];
    for (int i = 0; i < kPieces; i += kLanes)
        store(peaks + i, find_peaks<S::kWide>(x + i * kPiece));
    for (int first = 0; first < kPieces; first += kShared) {
        float peak = peaks[first];
        for (int i = first + 1; i < first + kShared; ++i) peak = peak > peaks[i] ? peak : peaks[i];
        span.scales[first / kShared] = peak * (1.0f / 127);
        const Floats inverse = splat(127 / peak);
        for (int at = first * kPiece; at < (first + kShared) * kPiece; at += kPiece) {
            Floats scaled[kPiece / kLanes];
            for (int i = 0; i < kPiece / kLanes; ++i)
                scaled[i] = load(x + at + i * kLanes) * inverse;
            store_rounded(span.values + at, scaled);
        }
    }
}

template <class S>
void encode_span(const float* x, int n, char* to) {
    float padded[kSpan];
    if (n < kSpan) {
        for (int i = 0; i < kSpan; ++i) padded[i] = i < n ? x[i] : 0;
        x = padded;
    }
    auto& span = *reinterpret_cast<typename S::Span*>(to);
    round_values<S>(x, span);

    int32_t sums[kPieces];
    if constexpr (S::kMins > 0) {
        sum_values<kSpan / S::kMins>(span.values, 0x01010101, sums);
        for (int i = 0; i < S::kMins; ++i) span.sums[i] = float(sums[i]) * span.scales[0];
    } else if constexpr (S::kZero > 0 && kShortSums && !S::kWide) {
        int32_t upper[kPieces];
        sum_values<S::kRun>(span.values, 0x00000101, sums);
        sum_values<S::kRun>(span.values, 0x01010000, upper);
        for (int i = 0; i < S::kRuns; ++i) {
            span.starts[i] = uint16_t(-S::kZero * sums[i]) | uint32_t(-S::kZero * upper[i]) << 16;
        }
    } else if constexpr (S::kZero > 0) {
        sum_values<S::kRun>(span.values, 0x01010101, sums);
        for (int i = 0; i < S::kRuns; ++i) span.starts[i] = uint32_t(-S::kZero * sums[i]);
    }
}

}  // namespace qn::cpu::QN_ISA
