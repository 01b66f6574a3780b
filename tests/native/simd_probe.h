// Exposes the primitives of simd.h to their test, over arrays of a whole number of vectors.
#pragma once

#include <cstdint>

#include "ops/cpu/isa.h"

namespace qn::cpu {

struct SimdProbe {
    int lanes;
    void (*exp)(const float* x, float* y, int n);
    void (*widen_f16)(const uint16_t* x, float* y, int n);
    void (*narrow_f16)(const float* x, uint16_t* y, int n);
    void (*transpose)(float* square);
};

QN_KERNEL_TABLE(SimdProbe, simd_probe)

}  // namespace qn::cpu
