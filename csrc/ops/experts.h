#pragma once

#include <optional>
#include <vector>

#include "model/weights.h"
#include "ops/route.h"

namespace qn {

// One layer's part of an expert cache.
struct CachedExperts {
    Mlp blank;                    // on the GPU: an expert whose weights are zero
    std::vector<int64_t> places;  // of each expert, in bytes from the blank: zero if it is absent
    std::vector<int> uses;        // of each, which the CPU adds to
};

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

    // Only for CUDA's tier. Unless null these are int64 [n_expert], and an expert's matrix lies
    // that many bytes from the one in `routed`.
    Mlp places{};
    // Only for the CPU's tuned tier. Unless null it leaves out the experts that are there, counts
    // the uses of all, and has no residual.
    CachedExperts* cached = nullptr;
};

}  // namespace qn
