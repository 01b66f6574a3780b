#pragma once

#include <vector>

#include "base/tensor.h"

namespace qn {

// Some rows of a step, ascending. Their number belongs to a graph's shape; they themselves are read
// at each run, so they must outlive it.
using RowList = std::vector<int32_t>;

// y[i] = x[indices[i]]
//   x [width, rows]   indices int32 [count]   y [width, count]
struct TakeRows {
    Tensor x, indices;
};

}  // namespace qn
