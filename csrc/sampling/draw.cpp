#include "sampling/draw.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace qn {
namespace {

// gumbel(u) <= -log(u), which u's exponent bounds without a logarithm.
float gumbel_bound(float uniform) {
    int32_t bits;
    std::memcpy(&bits, &uniform, sizeof bits);
    return 0.6932f * float(127 - (bits >> 23));
}

}  // namespace

void keep_best(std::vector<Candidate>& tokens, size_t count) {
    if (tokens.size() <= count) return;
    std::nth_element(tokens.begin(), tokens.begin() + (count - 1), tokens.end(),
                     [](const Candidate& a, const Candidate& b) { return is_better(a, b); });
    tokens.resize(count);
}

Pool::Pool(const std::vector<Candidate>& tokens, const Rule& rule)
    : tokens_(tokens), rule_(rule), best_(-INFINITY) {
    for (const Candidate& c : tokens) best_ = std::max(best_, c.logit);
    bar_ = best_ + std::log(rule.min_p);
}

float Pool::score(const Candidate& c) const {
    return (c.logit - best_) * rule_.draw.coldness + gumbel(uniform_of(rule_.draw.key, c.token));
}

double Pool::mass_above(const Candidate& limit) const {
    double mass = 0;
    for (const Candidate& c : tokens_) {
        if (is_better(c, limit)) mass += std::exp(c.logit - best_);
    }
    return mass;
}

Pool::Winner Pool::best_scored_above(const Candidate& limit) const {
    Candidate leader{};
    float lead = -INFINITY;
    for (const Candidate& c : tokens_) {
        if (c.logit < bar_ || !is_better(c, limit)) continue;
        const float height = (c.logit - best_) * rule_.draw.coldness;
        if (height + gumbel_bound(uniform_of(rule_.draw.key, c.token)) < lead) continue;
        const float mine = score(c);
        if (mine > lead || (mine == lead && c.token < leader.token)) leader = c, lead = mine;
    }
    return {leader, lead, rule_.top_p < 1 ? mass_above(leader) : 0};
}

// A leader outside the nucleus rules out all below it too. At the usual top-p that is rare, and
// each retry leaves a random share of the field, so nothing is ever sorted.
Pool::Winner Pool::draw(double total) const {
    Winner winner = best_scored_above({INT32_MAX, -INFINITY});
    while (winner.mass_above > 0 && winner.mass_above >= rule_.top_p * total)
        winner = best_scored_above(winner.candidate);
    return winner;
}

int32_t choose_among(std::vector<Candidate>& tokens, const Rule& rule) {
    require(!tokens.empty(), "No token is left to choose: logit_bias, ignore_eos or a constraint ",
            "rules out all of them.");
    keep_best(tokens, rule.top_k);
    if (tokens.size() == 1) return tokens[0].token;
    const Pool pool(tokens, rule);
    return pool.draw(rule.top_p < 1 ? pool.mass() : 0).candidate.token;
}

}  // namespace qn
