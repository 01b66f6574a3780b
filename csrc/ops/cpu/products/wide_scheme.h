// The scheme (see scheme.h) for weights of eight bits on processors with short sums.
//
// Two products of full bytes overflow 16 bits. So the four activations whose products meet in one
// short sum form a set with a step of its own, at which neither the positive ones nor the negative
// ones add up to more than 128. The step is an integer times the run's scale, and costs nothing:
// widening the sum takes a multiplication anyway. Four values that share 128 steps are rounded
// about as finely as ggml's 32 that share a peak, and more finely beside an outlier.
#pragma once

#include "ops/cpu/products/scheme.h"

namespace qn::cpu::QN_ISA {

struct WideScheme {
    static constexpr int kRun = 32, kRuns = kSpan / kRun, kMins = 0;
    static constexpr bool kSpanScale = false, kStarts = true;
    static constexpr int kStep = 2, kTileTokens = 4;

    struct Span {
        int8_t values[kSpan];
        uint32_t steps[kRun / 8][kRuns];  // of two sets: values 0, 1, 4, 5 and 2, 3, 6, 7 of eight
        uint32_t starts[kRuns];
        float scales[kRuns];
    };

    template <class Sum, int kCount>
    static QN_INLINE void add(Sum (&sums)[kCount], const Ints (&w)[kStep][kCount], const Span& x,
                              size_t first, int i) {
        Ints sets[kCount] = {};
        dot_short(sets, w[0], load_quad(x.values + first), i);
        dot_short(sets, w[1], load_quad(x.values + first), i + 1);
        const Ints steps = splat_ints(x.steps[first % kRun / 8 + i / 2][first / kRun]);
        for (int s = 0; s < kCount; ++s) sums[s] = add_scaled(sums[s], sets[s], steps);
    }

    static QN_INLINE Ints whole(Ints sum) { return sum; }

    // Each lane encodes one run.
    template <int kZero>
    static void encode(const float* x, int n, char* to) {
        static_assert(kZero == 128 && kRuns <= kLanes && kSets <= kLanes);
        float padded[kLanes * kRun];
        x = zero_padded(x, n, padded);
        Set sets[kSets];
        Floats reaches[kSets], largest = splat(kTinyPeak);
        for (int i = 0; i < kRun / 4; ++i) {
            const Columns c = columns(x + 4 * i, kRun * sizeof(float));
            for (int j = 0; j < 4; ++j)
                sets[i / 2 * 2 + j / 2][i % 2 * 2 + j % 2] = as_floats(c.at[j]);
        }
        for (int i = 0; i < kSets; ++i) largest = max(largest, reaches[i] = reach(sets[i]));

        Span& span = *reinterpret_cast<Span*>(to);
        const Floats scale = largest / splat(127 * kLargestStep), inverse = splat(1) / scale;
        Floats total = zero(), words[kLanes] = {};
        for (int i = 0; i < kSets; i += 2) {
            Ints steps[2], pairs[2][2];
            for (int j = 0; j < 2; ++j) {
                Set& set = sets[i + j];
                for (Floats& value : set) value = value * inverse;
                const Floats step = choose_step(set, reaches[i + j] * inverse);
                const Floats per_step = splat(1) / step;
                for (Floats& value : set) value = nearest(value * per_step);
                total = fma(step, (set[0] + set[1]) + (set[2] + set[3]), total);
                steps[j] = to_ints(step);
                for (int k = 0; k < 2; ++k) {
                    pairs[k][j] =
                        byte_of(to_ints(set[2 * k]), 0) | byte_of(to_ints(set[2 * k + 1]), 0) << 8;
                }
            }
            store_runs(span.steps[i / 2], as_floats(steps[0] | steps[1] << 16));
            for (int k = 0; k < 2; ++k) words[i + k] = as_floats(pairs[k][0] | pairs[k][1] << 16);
        }
        transpose(words);
        for (int run = 0; run < kRuns; ++run)
            std::memcpy(span.values + run * kRun, &words[run], kRun);
        store_runs(span.starts, as_floats(to_ints(zero() - total) << 7));
        store_runs(span.scales, scale);
    }

private:
    static constexpr int kSets = kRun / 4, kLargestStep = 2048;
    using Set = Floats[4];

    template <class T>
    static QN_INLINE void store_runs(T (&to)[kRuns], Floats lanes) {
        std::memcpy(to, &lanes, sizeof to);
    }

    // For whole numbers below 2^22, which the low bits of floats near 1.5 * 2^23 hold.
    static QN_INLINE Ints to_ints(Floats x) {
        return as_ints(x + splat(0x1.8p23f)) - as_ints(splat(0x1.8p23f));
    }

    // The larger of the positive values' sum and the negative values'.
    static QN_INLINE Floats reach(const Set& set) {
        Floats sum = zero(), positive = zero();
        for (Floats value : set) {
            sum = sum + value;
            positive = positive + max(zero(), value);
        }
        return max(positive, positive - sum);
    }

    // Of the finest step and a slightly coarser one, the one at which the values round better.
    static QN_INLINE Floats choose_step(const Set& set, Floats reach) {
        const Ints step_bits = splat_ints(2 * kLargestStep - 1);
        Floats best = splat(1e9f);
        for (int i = 0; i < 2; ++i) {
            const Floats wanted = reach * splat(i == 0 ? 1 / 127.0f : 1 / 125.5f);
            const Floats step = max(splat(1), nearest(wanted + splat(0.499f)));
            const Floats per_step = splat(1) / step;
            Floats error = splat(1e-6f), sum = zero();
            for (Floats value : set) {
                const Floats whole = nearest(value * per_step), miss = fnma(value, per_step, whole);
                error = fma(miss, miss, error);
                sum = sum + whole;
            }
            // Four ties can round a sum up to 129, which must lose. The step rides in the low bits.
            const Ints cost = as_ints(error + max(zero(), magnitude(sum) - splat(128)) * splat(9));
            best = min(best, as_floats(((cost | step_bits) ^ step_bits) | to_ints(step)));
        }
        return to_floats(as_ints(best) & step_bits);
    }
};

}  // namespace qn::cpu::QN_ISA
