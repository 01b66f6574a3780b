#pragma once

#include "model/weights.h"

namespace qn {

// For each value head, token by token, with its key head's q and k as given:
//   S = exp(g) S;   S += k (beta (v - S^T k))^T;   y = scale S^T q
//
//   q, k [key_width, tokens]   v, y [value_width, tokens]   g, beta [n_value, tokens]   g <= 0
//   state [key_dim, value_dim, n_value, seqs], updated in place
// Unlike the model's ops, it takes several sequences of several tokens, one after the other.
struct DeltaRule {
    DeltaHeads heads;
    Tensor q, k, v, g, beta;
    Tensor state;
    float scale;
};

}  // namespace qn
