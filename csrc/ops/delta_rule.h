#pragma once

#include "model/weights.h"

namespace qn {

// For each value head, token by token, with its key head's q and k as given:
//   S = exp(g) S;   S += k (beta (v - S^T k))^T;   y = scale S^T q
//
//   q, k [key_width, tokens]   v, y [value_width, tokens]   g, beta [n_value, tokens]   g <= 0
//   state [key_dim, value_dim, n_value, seqs], updated in place
// It sees no spans: its sequences are equally long, and lie one after the other.
struct DeltaRule {
    DeltaHeads heads;
    Tensor q, k, v, g, beta;
    Tensor state;
    float scale;
    bool leaves_state = false;  // only the portable tier is asked to

    int n_seqs() const { return int(state->ne[3]); }
    int n_tokens() const { return int(q->ne[1]) / n_seqs(); }
};

// The gradients of q, k, v, g and beta, shaped as they are, for one sequence with untiled heads.
// It leaves the state alone, and takes d_state from the last token back to before the first.
struct DeltaRuleBackward {
    DeltaRule rule;
    Tensor d_y, d_state;
};

}  // namespace qn
