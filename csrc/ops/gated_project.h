#pragma once

#include "model/weights.h"

namespace qn {

// y = silu(G n) * (U n), with n = rmsnorm(x)
//   x [n_in, tokens]   G, U [n_in, n_out], any weight types   y [n_out, tokens]
// Where a tier declines it, it becomes norm_project and swiglu.
struct GatedProject {
    Tensor x;
    Norm norm;
    Tensor gate;
    Tensor up;
};

}  // namespace qn
