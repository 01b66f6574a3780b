// The vector form of the products.
#pragma once

#include "ops/cuda/products/products.h"

namespace qn::cuda::gemv {

void project(const Projection& p, void* stream);

// The floats that a token has in `hidden`: the SwiGLU of each slot, back to back.
constexpr int hidden_width(const Mixture& m) {
    return m.n_used * m.gate[Mixture::kRouted].n_out + m.gate[Mixture::kShared].n_out;
}

void experts_up(const Mixture& m, float* hidden, void* stream);
void experts_down(const Mixture& m, const float* hidden, void* stream);

}  // namespace qn::cuda::gemv
