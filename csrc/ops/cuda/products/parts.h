// Results that several blocks contribute to. Each stores its part, and a later kernel adds them.
#pragma once

#include "ops/cuda/products/products.h"

namespace qn::cuda {

struct Parts {
    TokenRows first;
    int count = 1;
    int64_t stride = 0;  // from one part to the next
    // Unless null, the sums still lack the norm's factor. For each row, these are the sums of the
    // squares of its input's chunks.
    TokenRows squares;
    int n_in = 0;
    float eps = 0;
};

// y = residual + the parts, in their order. `residual` may be null.
struct PartSum {
    Parts parts;
    int n_tokens, width;
    TokenRows residual, y;
    int up_offset = 0;  // unless zero, y is the SwiGLU of each sum and the one that far beyond it
};

void add_parts(const PartSum& sum, void* stream);

}  // namespace qn::cuda
