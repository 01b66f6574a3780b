#include <math.h>

#include "ops/cpu/products/rows.h"
#include "ops/cpu/simd.h"

namespace qn::cpu::QN_ISA {
namespace {

float dot(const float* a, const float* b, int n) {
    Floats sums[4] = {zero(), zero(), zero(), zero()};
    int i = 0;
    for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
        QN_UNROLL
        for (int j = 0; j < 4; ++j) {
            sums[j] = fma(load(a + i + j * kLanes), load(b + i + j * kLanes), sums[j]);
        }
    }
    for (; i < n; i += kLanes) {
        sums[0] = fma(load_first(a + i, n - i), load_first(b + i, n - i), sums[0]);
    }
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// y = f(a, b), element by element.
template <class Function>
QN_INLINE void combine(const float* a, const float* b, float* y, int n, Function f) {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes) store(y + i, f(load(a + i), load(b + i)));
    if (i < n) store_first(y + i, f(load_first(a + i, n - i), load_first(b + i, n - i)), n - i);
}

void rms_norm(const float* x, const float* weight, float eps, float* y, int n) {
    const Floats scale = splat(1 / sqrtf(dot(x, x, n) / float(n) + eps));
    combine(x, weight, y, n, [=](Floats a, Floats w) { return a * scale * w; });
}

void swiglu(const float* gate, const float* up, float factor, float* y, int n) {
    combine(gate, up, y, n, [=](Floats g, Floats u) { return silu(g) * u * splat(factor); });
}

}  // namespace

const RowKernels row_kernels = {dot, rms_norm, swiglu};

}  // namespace qn::cpu::QN_ISA
