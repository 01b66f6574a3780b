// The rule by which a token is chosen, which holds whatever is known of the row.
//
// Tokens are ranked by their adjusted logits. One is kept if it is the first, or if
//   fewer than top_k rank above it,
//   those hold less than top_p of the mass that the best top_k have together, and
//   it is at least min_p times as likely as the first.
// The kept token with the best score (ops/candidates.h) is chosen.
#pragma once

#include <cmath>
#include <cstring>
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

struct Winner {
    Candidate candidate{INT32_MAX, -INFINITY};
    float score = -INFINITY;
    double mass_above = 0;  // 0 without a top-p
};

// Scores and masses count from the best logit: a mass is exp(logit - best).
struct Scale {
    Scale(float best_logit, const Rule& rule)
        : best(best_logit), min_p_bar(best + std::log(rule.min_p)), draw(rule.draw) {}

    float score(const Candidate& c) const {
        return (c.logit - best) * draw.coldness + gumbel(uniform_of(draw.key, c.token));
    }

    // Rules out nearly every loser without a logarithm: gumbel(u) <= -log(u), which u's exponent
    // bounds.
    bool may_reach(const Candidate& c, float score) const {
        const float uniform = uniform_of(draw.key, c.token);
        int32_t bits;
        std::memcpy(&bits, &uniform, sizeof bits);
        return (c.logit - best) * draw.coldness + 0.6932f * float(127 - (bits >> 23)) >= score;
    }

    // Makes `c` the leader if it passes min-p, outranks `limit` and has the better score.
    void offer(const Candidate& c, const Candidate& limit, Winner& leader) const;

    float best, min_p_bar;
    DrawRequest draw;
};

// The best scored of `field` that passes min-p, and has less than top_p of `total` above it.
// A leader outside the nucleus rules out all below it too. At the usual top-p that is rare, and
// each retry leaves a random share of the field, so nothing is ever sorted.
template <class Field>
Winner draw(const Field& field, float top_p, double total) {
    Winner winner;
    do {
        winner = field.leader_above(winner.candidate);
        if (top_p < 1) winner.mass_above = field.mass_above(winner.candidate);
    } while (winner.mass_above > 0 && winner.mass_above >= top_p * total);
    return winner;
}

// The first tokens of the ranking, in any order.
class Contenders : public Scale {
public:
    // `tokens` is not empty, and must outlive the pool.
    Contenders(const std::vector<Candidate>& tokens, const Rule& rule);

    double mass() const { return mass_above(Winner().candidate); }
    double mass_above(const Candidate& limit) const;
    Winner leader_above(const Candidate& limit) const;

private:
    const std::vector<Candidate>& tokens_;
};

// The choice when `tokens` holds all that top-k keeps, and perhaps more.
int32_t choose_among(std::vector<Candidate>& tokens, const Rule& rule);

}  // namespace qn
