#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness.h"
#include "simd_probe.h"

using namespace qn::test;
using qn::cpu::simd_probe;

QN_TEST(simd_exp_is_accurate) {
    std::vector<float> x = uniform(4096, -87, 88), y(x.size());
    simd_probe(isa).exp(x.data(), y.data(), int(x.size()));
    double worst = 0;
    for (size_t i = 0; i < x.size(); ++i) {
        worst = std::max(worst, std::abs(y[i] / std::exp(double(x[i])) - 1));
    }
    expect(worst < 0x1p-22, "2 ulp");
}

QN_TEST(simd_exp_handles_extremes) {
    float x[16] = {0, -88, -1e30f, -INFINITY, 1e30f, NAN}, y[16];
    simd_probe(isa).exp(x, y, 16);
    expect(y[0] == 1, "exp(0) is exactly 1");
    expect(y[1] == 0 && y[2] == 0 && y[3] == 0, "underflow gives 0");
    expect(y[4] > 1e38f && std::isfinite(y[4]), "overflow saturates");
    expect(std::isnan(y[5]), "NaN stays");
}

QN_TEST(simd_halves_round_to_even) {
    constexpr int n = 0x7c00;  // the finite positive halves
    std::vector<uint16_t> halves(n), back(n);
    std::iota(halves.begin(), halves.end(), uint16_t(0));
    std::vector<float> wide(n);
    simd_probe(isa).widen_f16(halves.data(), wide.data(), n);
    expect(wide[1] == 0x1p-24f && wide[0x3c00] == 1 && wide[n - 1] == 65504, "known values");
    simd_probe(isa).narrow_f16(wide.data(), back.data(), n);
    expect(back == halves, "the round trip");

    for (int i = 0; i < n; ++i) {
        wide[i] = -(wide[i] + (i + 1 < n ? wide[i + 1] : 65536)) / 2;
        halves[i] = uint16_t(0x8000 + i + i % 2);
    }
    simd_probe(isa).narrow_f16(wide.data(), back.data(), n);
    expect(back == halves, "negative midpoints");
}

QN_TEST(simd_transposes) {
    const int n = simd_probe(isa).lanes;
    const std::vector<float> before = uniform(n * n);
    std::vector<float> after = before;
    simd_probe(isa).transpose(after.data());
    for (int i = 0; i < n * n; ++i) expect(after[i] == before[i % n * n + i / n], "an element");
}
