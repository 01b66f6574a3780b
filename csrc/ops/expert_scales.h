#pragma once

#include <algorithm>

#include "model/weights.h"
#include "ops/builder.h"

namespace qn {

// An input [1, n_experts] with the scales_of() routed experts, or null if they have none.
inline Tensor expert_scales(Builder& b, Tensor weights, int64_t n_experts) {
    const float* const scales = scales_of(weights);
    if (!scales) return nullptr;
    return b.input(GGML_TYPE_F32, {1, n_experts},
                   [=](void* data) { std::copy_n(scales, n_experts, static_cast<float*>(data)); });
}

}  // namespace qn
