#pragma once

#include "base/tensor.h"

namespace qn {

// y = residual + W x
//   x [n_in, tokens]   W [n_in, n_out], any weight type   residual, y [n_out, tokens]
// A null residual counts as zero.
struct ProjectAdd {
    Tensor x;
    Tensor weights;
    Tensor residual;
};

}  // namespace qn
