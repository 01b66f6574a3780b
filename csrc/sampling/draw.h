// The rule by which a token is chosen, which holds whatever is known of the row.
//
// Tokens are ranked by their adjusted logits. One is kept if it is the first, or if
//   fewer than top_k rank above it,
//   those hold less than top_p of the mass that the best top_k have together, and
//   it is at least min_p times as likely as the first.
// The kept token with the best score (ops/candidates.h) is chosen.
#pragma once

#include <cmath>
#include <vector>

#include "ops/candidates.h"
#include "sampling/adjustments.h"

namespace qn {

struct Rule {
    const Adjustments& adjustments;
    size_t top_k;  // at least 1
    float top_p, min_p;
    DrawRequest draw;
};

inline bool is_better(const Candidate& a, const Candidate& b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

// Keeps the `count` best. If any went, the worst of them comes last.
void keep_best(std::vector<Candidate>& tokens, size_t count);

// The first tokens of the ranking, in any order. A mass is exp(logit - the first one's).
class Pool {
public:
    struct Winner {
        Candidate candidate;
        float score;
        double mass_above;  // 0 without a top-p
    };

    // `tokens` is not empty, and must outlive the pool.
    Pool(const std::vector<Candidate>& tokens, const Rule& rule);

    float best() const { return best_; }
    float min_p_bar() const { return bar_; }
    double mass() const { return mass_above({INT32_MAX, -INFINITY}); }
    float score(const Candidate& candidate) const;

    // Among those that pass min-p and have less than top_p of `total` above them.
    Winner draw(double total) const;

private:
    double mass_above(const Candidate& candidate) const;
    Winner best_scored_above(const Candidate& limit) const;

    const std::vector<Candidate>& tokens_;
    const Rule& rule_;
    float best_, bar_;
};

// The choice when `tokens` holds all that top-k keeps, and perhaps more.
int32_t choose_among(std::vector<Candidate>& tokens, const Rule& rule);

}  // namespace qn
