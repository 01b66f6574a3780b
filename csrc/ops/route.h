#pragma once

#include "model/weights.h"

namespace qn {

// logits = router rmsnorm(x);   shared_logit = shared_gate . rmsnorm(x)
//   x [n_embd, tokens]
// A small error here can flip an expert, so rmsnorm(x) must keep 10 bits or more of each element.
struct Route {
    Tensor x;
    Norm norm;
    Tensor router, shared_gate;
    Tensor narrow_router = nullptr;  // see ExpertWeights
};

// The choice is left to Experts: in decode each of its workers repeats the top-k, which costs less
// than waiting for one of them to do it. The tensors may be slices of one.
struct Routing {
    Tensor logits;        // [n_expert, tokens]
    Tensor shared_logit;  // [1, tokens]
};

}  // namespace qn
