// The kernels that move whole rows, against float64.
#include "ops/cuda/rows/rows.h"

#include <cmath>
#include <numeric>

#include "harness.h"

namespace qn::cuda {
namespace {

using namespace test;
using Doubles = std::vector<double>;

constexpr float kEps = 1e-6f;

Doubles normed(Doubles x, const float* weight) {
    const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / std::sqrt(squares / x.size() + kEps);
    return x;
}

const Check rows("rows", [] {
    for (const int width : {40, 1300}) {
        // Five rows of embeddings, five of x, then two carried ones, the first of them zeros.
        const int stride = width + 8;
        std::vector<float> values = random_floats(12 * stride, 3);
        std::fill_n(&values[10 * stride], width, 0.f);
        const std::vector<float> norms = random_floats(3 * width, 0.2f, 1);
        const std::vector<int32_t> sources{0, 2, 1, 4, 5};
        const Buffer<float> inputs{values}, weights{norms}, pairs(10 * width), taken(5 * width);
        const Buffer<int32_t> indices{sources};
        const Rows all{inputs.data(), stride};
        take_rows(all, indices.data(), width, 5, taken.data(), nullptr);
        pair_rows(
            {width, 5, 2, all, all.from_row(5), all.from_row(10), indices.data(), weights.data(),
             weights.data() + width, weights.data() + 2 * width, kEps, pairs.data()},
            nullptr);

        const auto row = [&](int i) {
            return Doubles(&values[i * stride], &values[i * stride] + width);
        };
        Doubles want_pairs, want_taken;
        const auto append = [](Doubles& to, const Doubles& x) {
            to.insert(to.end(), x.begin(), x.end());
        };
        for (int i = 0; i < 5; ++i) {
            const Doubles hidden =
                sources[i] < 2 ? row(10 + sources[i]) : normed(row(3 + sources[i]), &norms[0]);
            append(want_pairs, normed(row(i), &norms[width]));
            append(want_pairs, normed(hidden, &norms[2 * width]));
            append(want_taken, row(sources[i]));
        }
        expect_close("taken rows", taken.read(), want_taken, 0);
        expect_close("paired rows", pairs.read(), want_pairs, 1e-6);
    }
});

}  // namespace
}  // namespace qn::cuda
