// Kernels on one token's activations, which run between the products.
#pragma once

#include "ops/cpu/isa.h"

namespace qn::cpu {

struct RowKernels {
    float (*dot)(const float* a, const float* b, int n);
    void (*rms_norm)(const float* x, const float* weight, float eps, float* y, int n);
    // y = silu(gate) * up * factor; y may be gate.
    void (*swiglu)(const float* gate, const float* up, float factor, float* y, int n);
};

QN_KERNEL_TABLE(RowKernels, row_kernels)

}  // namespace qn::cpu
