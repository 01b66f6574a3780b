#include "ops/cpu/products/choices.h"

#include <algorithm>
#include <cmath>

#include "base/tensor.h"

namespace qn::cpu {

void choose_experts(const float* logits, int n_experts, int n_used, Choice* choices) {
    // An insertion sort, with the logits standing in for the weights.
    const auto insert = [&](int at, int expert, float logit) {
        for (; at > 0 && choices[at - 1].weight < logit; --at) choices[at] = choices[at - 1];
        choices[at] = {expert, logit};
    };
    for (int e = 0; e < n_used; ++e) insert(e, e, std::isnan(logits[e]) ? -INFINITY : logits[e]);
    float least = choices[n_used - 1].weight;
    for (int e = n_used; e < n_experts; ++e) {
        if (!(logits[e] > least)) continue;
        insert(n_used - 1, e, logits[e]);
        least = choices[n_used - 1].weight;
    }

    const float largest = choices[0].weight;
    float sum = 0;
    for (int i = 0; i < n_used; ++i)
        sum += choices[i].weight = std::exp(choices[i].weight - largest);
    for (int i = 0; i < n_used; ++i) choices[i].weight /= sum;
}

int group_visits(const Choice* choices, int n_tokens, int n_used, int n_experts, int limit,
                 const int64_t* elsewhere, int* counts, Visit* visits, Group* groups) {
    const auto is_here = [&](int expert) { return !elsewhere || !elsewhere[expert]; };
    std::fill_n(counts, n_experts, 0);
    for (int i = 0; i < n_tokens * n_used; ++i)
        counts[choices[i].expert] += is_here(choices[i].expert);

    int n_groups = 0;
    int* next_visit = counts;
    for (int expert = 0, first = 0; expert < n_experts; ++expert) {
        int left = counts[expert];
        next_visit[expert] = first;
        while (left > 0) {
            const int count = left / ceil_div(left, limit);
            groups[n_groups++] = {expert, first, count};
            first += count;
            left -= count;
        }
    }

    for (int t = 0; t < n_tokens; ++t) {
        for (const Choice* c = choices + t * n_used; c < choices + (t + 1) * n_used; ++c) {
            if (is_here(c->expert)) visits[next_visit[c->expert]++] = {t, c->weight};
        }
    }
    return n_groups;
}

}  // namespace qn::cpu
