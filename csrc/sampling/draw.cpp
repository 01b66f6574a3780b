#include "sampling/draw.h"

#include <algorithm>

#include "base/error.h"

namespace qn {

void keep_best(std::vector<Candidate>& tokens, size_t count) {
    if (tokens.size() <= count) return;
    std::nth_element(tokens.begin(), tokens.begin() + (count - 1), tokens.end(),
                     [](const Candidate& a, const Candidate& b) { return is_better(a, b); });
    tokens.resize(count);
}

void Scale::offer(const Candidate& c, const Candidate& limit, Winner& leader) const {
    if (c.logit < min_p_bar || c.logit == -INFINITY || !is_better(c, limit)) return;
    const float mine = score(c);
    if (mine > leader.score || (mine == leader.score && c.token < leader.candidate.token))
        leader = {c, mine};
}

Contenders::Contenders(const std::vector<Candidate>& tokens, const Rule& rule)
    : Scale(std::min_element(tokens.begin(), tokens.end(), is_better)->logit, rule),
      tokens_(tokens) {}

double Contenders::mass_above(const Candidate& limit) const {
    double mass = 0;
    for (const Candidate& c : tokens_) {
        if (is_better(c, limit)) mass += std::exp(c.logit - best);
    }
    return mass;
}

Winner Contenders::leader_above(const Candidate& limit) const {
    Winner leader;
    for (const Candidate& c : tokens_) {
        if (may_reach(c, leader.score)) offer(c, limit, leader);
    }
    return leader;
}

int32_t choose_among(std::vector<Candidate>& tokens, const Rule& rule) {
    require(!tokens.empty(), "No token is left to choose: logit_bias, ignore_eos or a constraint ",
            "rules out all of them.");
    keep_best(tokens, rule.top_k);
    if (tokens.size() == 1) return tokens[0].token;
    const Contenders pool(tokens, rule);
    return draw(pool, rule.top_p, rule.top_p < 1 ? pool.mass() : 0).candidate.token;
}

}  // namespace qn
