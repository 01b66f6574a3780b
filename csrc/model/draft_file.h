// How a prediction block's tensors relate to the model's.
#pragma once

#include "model/config.h"

namespace qn {

// Throws unless `draft` has the architecture, sizes and vocabulary of `model`.
void require_same_model(const GgufFile& draft, const GgufFile& model);

// Whether two matrices of one shape hold the same weights, up to the rounding of their types. It
// reads a few rows of each.
bool repeats(const FileTensor& a, const FileTensor& b);

}  // namespace qn
