#pragma once

#include <optional>

#include "model/weights.h"
#include "ops/route.h"

namespace qn {

// With h = rmsnorm(x), and p the softmax over a token's n_used largest logits:
//   y = residual + sum over the chosen e of p[e] routed[e](h) + sigmoid(shared_logit) shared(h)
//   x, residual, y [n_embd, tokens]
//
// It runs as two phases: `experts_up` (choice, gate, up, SwiGLU), and from the tier's call of
// Builder::phase("experts_down"), the down products and their sum, in a fixed order.
// Logits that are NaN must still choose valid, distinct experts. If a tier declines the op with its
// shared expert, it is offered the op without, and then shared_logit may be null.
struct Experts {
    Tensor x;
    Norm norm;
    Routing routing;
    int n_used;
    Mlp routed;
    std::optional<Mlp> shared;
    Tensor residual;
};

}  // namespace qn
