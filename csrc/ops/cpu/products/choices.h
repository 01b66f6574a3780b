// From the router's logits to the tokens of each expert.
#pragma once

#include <cstdint>

namespace qn::cpu {

struct Choice {
    int expert;
    float weight;
};

// The n_used largest logits, the first among equals, with their softmax. NaN counts as smallest.
void choose_experts(const float* logits, int n_experts, int n_used, Choice* choices);

// One token's visit to one expert.
struct Visit {
    int token;
    float weight;
};

// Consecutive visits to one expert.
struct Group {
    int expert, first, count;
};

// Sorts n_used choices for each token by expert, and then by token, and cuts them into groups of
// at most `limit`. Returns the number of groups. `counts` is scratch for n_experts numbers. Experts
// for which `elsewhere` is not zero are left out; it may be null.
int group_visits(const Choice* choices, int n_tokens, int n_used, int n_experts, int limit,
                 const int64_t* elsewhere, int* counts, Visit* visits, Group* groups);

}  // namespace qn::cpu
