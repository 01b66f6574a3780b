#pragma once

#include <vector>

#include "model/weights.h"

namespace qn {

// y[i] = W[i] rmsnorm(x)
//   x [n_in, tokens]   W[i] [n_in, n_out[i]], one to four, any weight types   y[i] [n_out[i],
//   tokens]
// The results may be slices of one tensor.
struct NormProject {
    Tensor x;
    Norm norm;
    std::vector<Tensor> weights;
};

}  // namespace qn
