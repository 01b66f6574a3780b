#include "simd_probe.h"

#include "ops/cpu/simd.h"

namespace qn::cpu::QN_ISA {

const SimdProbe simd_probe = {
    kLanes,
    [](const float* x, float* y, int n) {
        for (int i = 0; i < n; i += kLanes) store(y + i, exp(load(x + i)));
    },
    [](const uint16_t* x, float* y, int n) {
        for (int i = 0; i < n; i += kLanes) store(y + i, load_f16(x + i));
    },
    [](const float* x, uint16_t* y, int n) {
        for (int i = 0; i < n; i += kLanes) store_f16(y + i, load(x + i));
    },
    [](float* square) {
        Floats rows[kLanes];
        for (int i = 0; i < kLanes; ++i) rows[i] = load(square + i * kLanes);
        transpose(rows);
        for (int i = 0; i < kLanes; ++i) store(square + i * kLanes, rows[i]);
    },
};

}  // namespace qn::cpu::QN_ISA
