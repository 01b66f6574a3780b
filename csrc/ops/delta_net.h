#pragma once

#include "model/weights.h"
#include "state/layer_state.h"

namespace qn {

// q, k, v = silu(causal_conv(qkv));   q and k become x / sqrt(sum(x^2) + eps), head by head
// beta = sigmoid(gates.beta);   g = a softplus(gates.alpha + dt)
// y = rmsnorm(delta_rule(q, k, v, g, beta, scale = key_dim^-0.5)) * silu(z), head by head
//
//   qkv [channels, tokens]   z, y [value_width, tokens]   gates [2 n_value, tokens]
// Each span's state is updated in place; a tentative span fills its record instead.
struct DeltaNet {
    Tensor qkv, z, gates;
    DeltaWeights weights;
    DeltaState state;
};

}  // namespace qn
