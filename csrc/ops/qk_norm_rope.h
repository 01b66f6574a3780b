#pragma once

#include "model/weights.h"
#include "state/layer_state.h"

namespace qn {

// y = rope(rmsnorm(query));   cache.k[position] = rope(rmsnorm(k));   cache.v[position] = v
//   q_gate [2 dim n_query, tokens]   k, v [dim n_kv, tokens]   y [dim n_query, tokens]
// Norm and RoPE apply head by head. With a null q_gate it only fills the cache, and y means
// nothing.
struct QkNormRope {
    Tensor q_gate, k, v;
    AttentionWeights weights;
    KvCache cache;
};

}  // namespace qn
