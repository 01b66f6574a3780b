#pragma once

#include "model/weights.h"
#include "state/layer_state.h"

namespace qn {

// y = softmax(q K^T / sqrt(dim)) V * sigmoid(gate), over the cache's rows up to the token's own
//   q, y [dim n_query, tokens]   q_gate [2 dim n_query, tokens], of which it reads the gates
struct Attention {
    Tensor q, q_gate;
    AttentionHeads heads;
    KvCache cache;
};

}  // namespace qn
