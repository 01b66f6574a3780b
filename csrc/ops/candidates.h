#pragma once

#include "base/tensor.h"

namespace qn {

struct Candidate {
    int32_t token;
    float logit;
};

// The `count` largest logits of each row, in any order; among equals the lower token wins.
//   logits [n_vocab, rows]   y int32 [2 count, rows], holding Candidates   count <= n_vocab
// It saves copying whole rows from a GPU, and has no portable form: where no tier takes it, the
// sampler gets the rows.
struct Candidates {
    Tensor logits;
    int count;
};

}  // namespace qn
