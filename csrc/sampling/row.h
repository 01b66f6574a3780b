// Sampling from a whole row of logits in RAM.
#pragma once

#include "sampling/draw.h"

namespace qn {

struct Row {
    const float* logits;
    int n_vocab;

    // Whether no logit is NaN or +inf, and not all are -inf. The others rely on it.
    bool is_sound() const;

    // The `count` largest logits, in any order, but for those at -inf.
    std::vector<Candidate> best(size_t count) const;

    // log of the sum of exp(logit), given the largest.
    float log_normaliser(float max) const;

    int32_t choose(const Rule& rule) const;
};

}  // namespace qn
