// The product kernels, against double precision on the weights as ggml dequantises them.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "harness.h"
#include "product_samples.h"

namespace qn::test {
namespace {

using namespace cpu;

const ProductSamples& samples() {
    static const auto all = read_samples(QN_PRODUCT_SAMPLES);
    return *all;
}

// Sample blocks in an allocation of exactly their size, so that a sanitizer sees any overrun.
struct Weights {
    Weights(const TypeSamples& type, int width, int height, int n_samples = TypeSamples::kCount)
        : n_in(width), n_rows(height), row_bytes(size_t(width) / type.block * type.block_bytes) {
        bytes.reserve(row_bytes * n_rows);
        for (float draw : uniform(size_t(n_in) / type.block * n_rows, 0, 0.999f)) {
            const int i = int(draw * float(n_samples));
            bytes.insert(bytes.end(), type.bytes[i], type.bytes[i] + type.block_bytes);
            values.insert(values.end(), type.values[i], type.values[i] + type.block);
        }
    }

    std::vector<double> times(const std::vector<float>& x) const {
        std::vector<double> y;
        for (size_t first = 0; first < x.size(); first += n_in) {
            for (int r = 0; r < n_rows; ++r) {
                double sum = 0;
                for (int i = 0; i < n_in; ++i) sum += double(values[r * n_in + i]) * x[first + i];
                y.push_back(sum);
            }
        }
        return y;
    }

    // y = base + factor W x, in products of at most `rows` rows and `tokens` tokens.
    std::vector<float> times(const ProductKernel& kernel, const std::vector<float>& x,
                             int rows = 1 << 20, int tokens = kMaxTokens,
                             const float* base = nullptr, float factor = 1) const {
        const int n_tokens = int(x.size()) / n_in;
        const EncodedTokens encoded(kernel, x, n_in);
        std::vector<float> y(size_t(n_tokens) * n_rows, NAN);
        for (int r = 0; r < n_rows; r += rows) {
            for (int first = 0; first < n_tokens; first += tokens) {
                std::vector<Token> some;
                for (int t = first; t < std::min(first + tokens, n_tokens); ++t) {
                    const int at = t * n_rows + r;
                    some.push_back({encoded.token(t), base ? base + at : nullptr, factor, &y[at]});
                }
                kernel.multiply({&bytes[r * row_bytes], row_bytes, n_in, std::min(rows, n_rows - r),
                                 nullptr, some.data(), int(some.size()), encoded.span_stride(),
                                 &samples().codebooks});
            }
        }
        return y;
    }

    int n_in, n_rows;
    size_t row_bytes;
    std::vector<char> bytes;
    std::vector<float> values;
};

// Activations that every scheme holds exactly: in each eight, a 127 in two neighbouring pairs, and
// small whole numbers of the other sign.
std::vector<float> exact_activations(size_t count) {
    std::vector<float> x = uniform(count, 0, 42);
    for (float* eight = x.data(); eight < x.data() + count; eight += 8) {
        const int draw = int(eight[0] * 100), at = draw % 8, sign = draw / 8 % 2 ? 1 : -1;
        for (int i = 0; i < 8; ++i)
            eight[i] = float(sign * (i == at || i == (at ^ 2) ? -127 : int(eight[i])));
    }
    return x;
}

// x with each `span` rounded to whole multiples of its peak over 127, as ggml rounds it.
std::vector<float> rounded(std::vector<float> x, size_t span) {
    for (auto first = x.begin(); first < x.end(); first += span) {
        const auto [low, high] = std::minmax_element(first, first + span);
        const float step = std::max(-*low, *high) / 127;
        std::for_each(first, first + span, [=](float& v) { v = std::round(v / step) * step; });
    }
    return x;
}

std::vector<float> rounded_to_bf16(std::vector<float> x) {
    for (float& value : x) {
        int exponent;
        const float fraction = std::frexp(value, &exponent);
        value = std::ldexp(std::round(fraction * 256), exponent - 8);
    }
    return x;
}

template <class Values>
double distance(const Values& a, const std::vector<double>& b) {
    double sum = 0;
    for (size_t i = 0; i < b.size(); ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
    return std::sqrt(sum);
}

constexpr double kFloatTolerance = 4e-6, kBf16Tolerance = 0x1p-7;

struct Subject : ProductKernel {
    double tolerance;  // with exact activations
};

template <class Check>
void each_type(Isa isa, Check check) {
    for (const TypeSamples& type : samples()) {
        const ProductKernel* kernel = find_kernel(isa, type.type, kMaxTokens);
        expect((kernel == nullptr) == (isa == Isa::scalar),
               join(type.name, " has a vector kernel"));
        const bool rounds_weights = isa == Isa::amx && type.quantized;
        if (kernel)
            check(type, Subject{*kernel, rounds_weights ? kBf16Tolerance : kFloatTolerance});
    }
}

QN_TEST(products_match_for_any_shape) {
    each_type(isa, [](const TypeSamples& type, const Subject& kernel) {
        const int cases[][3] = {{1, 1, 6},    {1, 8, 1},          {9, 43, 1},  {3, 96, 1},
                                {44, 299, 1}, {3, 33, 2},         {7, 16, 3},  {8, 47, 4},
                                {9, 64, 5},   {2, 15, 11},        {1, 70, 16}, {17, 5, 17},
                                {2, 32, 33},  {1, 35, kMaxTokens}};
        for (const auto& [blocks, n_rows, n_tokens] : cases) {
            const Weights w(type, blocks * type.block, n_rows);
            const auto x = exact_activations(size_t(w.n_in) * n_tokens);
            expect_close(w.times(kernel, x), w.times(x), kernel.tolerance,
                         join(type.name, ' ', w.n_in, 'x', n_rows, ", ", n_tokens, " tokens"));
        }
    });
}

QN_TEST(products_of_extreme_values_do_not_overflow) {
    each_type(isa, [](const TypeSamples& type, const Subject& kernel) {
        const Weights w(type, kSpan, 32, 2);
        for (float sign : {1.0f, -1.0f}) {
            const std::vector<float> x(kSpan, sign);
            // Four equal values that share 127 steps get 32 each, in place of 31.75.
            expect_close(w.times(kernel, x), w.times(x), 0.008, type.name);
        }
        const std::vector<float> zeros(kSpan, 0);
        expect_close(w.times(kernel, zeros), w.times(zeros), 0, join(type.name, " times zeros"));
    });
}

QN_TEST(products_round_activations_as_finely_as_ggml) {
    each_type(isa, [](const TypeSamples& type, const Subject& kernel) {
        const Weights w(type, 2 * kSpan, 64);
        std::vector<float> x = uniform(size_t(w.n_in) * 64, -0.999f, 0.999f);
        for (float& value : x) value = std::atanh(value);  // bell-shaped
        const std::vector<double> expected = w.times(x);
        if (type.type == GGML_TYPE_F32 || type.type == GGML_TYPE_F16) {
            return expect_close(w.times(kernel, x), expected, kernel.tolerance, type.name);
        }
        const auto as_ggml = type.quantized ? rounded(x, type.block) : rounded_to_bf16(x);
        const double ratio =
            distance(w.times(kernel, x), expected) / distance(w.times(as_ggml), expected);
        expect(ratio < 1.02, join(type.name, " errs ", ratio, " times as much"));
    });
}

QN_TEST(products_add_to_a_base) {
    each_type(isa, [](const TypeSamples& type, const Subject& kernel) {
        const Weights w(type, kSpan, 37);
        const auto x = exact_activations(3 * kSpan), base = uniform(3 * 37, -100, 100);
        std::vector<double> expected = w.times(x);
        for (size_t i = 0; i < base.size(); ++i) expected[i] = base[i] + 0.25 * expected[i];
        expect_close(w.times(kernel, x, 37, 3, base.data(), 0.25f), expected, kernel.tolerance,
                     type.name);
    });
}

QN_TEST(products_do_not_depend_on_how_they_are_cut) {
    each_type(isa, [](const TypeSamples& type, const Subject& kernel) {
        const Weights w(type, 2 * kSpan, 40);
        const auto x = uniform(size_t(w.n_in) * 12);
        const auto whole = w.times(kernel, x);
        for (int tokens = type.quantized ? 1 : 2; tokens < 5; ++tokens) {
            expect(w.times(kernel, x, 8 * tokens, tokens) == whole,
                   join(type.name, " by ", tokens));
        }
    });
}

}  // namespace
}  // namespace qn::test
