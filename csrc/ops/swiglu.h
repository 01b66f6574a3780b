#pragma once

#include "base/tensor.h"

namespace qn {

// y = silu(gate) * up * sigmoid(scale)
//   gate, up, y [width, tokens]   scale [1, tokens], or null for a factor of 1
// It serves dense layers, and a shared expert that runs apart from the routed ones.
struct Swiglu {
    Tensor gate;
    Tensor up;
    Tensor scale;
};

}  // namespace qn
