// A row is walked in runs of 32 logits, one for each word of a mask. The loops over a run have no
// branches, so that compilers vectorise them.
#include "sampling/row.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace qn {
namespace {

constexpr int kRun = 32;
using Mask = std::vector<uint32_t>;

template <class To, class From>
To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

constexpr float kMaxDepth = 80;

// To 3e-7, from -kMaxDepth to 0. Elsewhere it gives any bits.
float exp_of_nonpositive(float x) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
    const float rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float series =
        1 + r * (1 + r * (1 / 2.f +
                          r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return bit_cast<float>(bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(rounded) << 23));
}

// Of the tokens in `allowed`, or all if that is empty. A last run that is short is never full.
Mask mask_of(int n_vocab, const Mask& allowed = {}) {
    Mask mask = allowed;
    mask.resize(ceil_div(n_vocab, kRun), allowed.empty() ? ~0u : 0);
    if (n_vocab % kRun) mask.back() &= (1u << n_vocab % kRun) - 1;
    return mask;
}

float just_below(float x) { return std::nextafter(x, -INFINITY); }

bool any_above(const float* run, int count, float bar) {
    int n_above = 0;
    for (int i = 0; i < count; ++i) n_above += run[i] > bar;
    return n_above > 0;
}

// The `count` best tokens in `mask` that are not at -inf, and perhaps some more.
std::vector<Candidate> gather(const Row& row, const Mask& mask, size_t count) {
    std::vector<Candidate> found;
    float bar = -INFINITY;
    for (int first = 0; first < row.n_vocab; first += kRun) {
        const uint32_t word = mask[first / kRun];
        const float* run = row.logits + first;
        if (!word || (first + kRun <= row.n_vocab && !any_above(run, kRun, bar))) continue;
        for (int i = 0; i < kRun; ++i) {
            if (word >> i & 1 && run[i] > bar) found.push_back({first + i, run[i]});
        }
        if (found.size() / 2 <= count) continue;
        keep_best(found, count);
        bar = found.back().logit;  // later tokens lose a tie
    }
    return found;
}

// The sum of exp(logit - max) over the logits above `bar`, none of which exceeds max.
double mass_of(const float* logits, int count, float max, float bar) {
    bar = std::max(bar, just_below(max - kMaxDepth));
    const auto mass = [=](float logit) {
        const auto wanted = uint32_t(-int32_t(logit > bar));
        return bit_cast<float>(bit_cast<uint32_t>(exp_of_nonpositive(logit - max)) & wanted);
    };
    double sums[kRun] = {};
    for (; count >= kRun; logits += kRun, count -= kRun) {
        if (!any_above(logits, kRun, bar)) continue;
        for (int i = 0; i < kRun; ++i) sums[i] += mass(logits[i]);
    }
    for (int i = 0; i < count; ++i) sums[i] += mass(logits[i]);
    return std::accumulate(sums, sums + kRun, 0.0);
}

// A row of adjusted logits, to draw from without a top-k.
struct Field : Scale {
    const std::vector<float>& logits;

    double mass() const { return mass_of(logits.data(), int(logits.size()), best, -INFINITY); }

    double mass_above(const Candidate& limit) const {
        const int n_later = int(logits.size()) - limit.token;
        return mass_of(logits.data(), limit.token, best, just_below(limit.logit)) +
               mass_of(logits.data() + limit.token, n_later, best, limit.logit);
    }

    Winner leader_above(const Candidate& limit) const {
        const float bar = just_below(std::max(min_p_bar, limit.logit));
        Winner leader;
        for (int first = 0; first < int(logits.size()); first += kRun) {
            if (!any_above(&logits[first], kRun, bar)) continue;
            for (int token = first; token < first + kRun; ++token) {
                if (may_reach({token, logits[token]}, leader.score))
                    offer({token, logits[token]}, limit, leader);
            }
        }
        return leader;
    }
};

// Fills whole runs, with -inf for what is not in `mask`.
void copy_masked(const Row& row, const Mask& mask, std::vector<float>& to) {
    to.assign(row.logits, row.logits + row.n_vocab);
    to.resize(mask.size() * kRun);
    uint32_t bits[kRun];
    for (int i = 0; i < kRun; ++i) bits[i] = 1u << i;
    for (size_t w = 0; w < mask.size(); ++w) {
        const uint32_t word = mask[w];
        if (word == ~0u) continue;
        float* run = &to[w * kRun];
        for (int i = 0; i < kRun; ++i) {
            const uint32_t kept = word & bits[i] ? ~0u : 0;
            run[i] = bit_cast<float>((bit_cast<uint32_t>(run[i]) & kept) |
                                     (bit_cast<uint32_t>(-INFINITY) & ~kept));
        }
    }
}

}  // namespace

bool Row::is_sound() const {
    int n_numbers = 0, n_possible = 0;
    for (int i = 0; i < n_vocab; ++i) {
        n_numbers += logits[i] < INFINITY;
        n_possible += logits[i] > -INFINITY;
    }
    return n_numbers == n_vocab && n_possible > 0;
}

std::vector<Candidate> Row::best(size_t count) const {
    std::vector<Candidate> found = gather(*this, mask_of(n_vocab), count);
    keep_best(found, count);
    return found;
}

float Row::log_normaliser(float max) const {
    return max + float(std::log(mass_of(logits, n_vocab, max, -INFINITY)));
}

int32_t Row::choose(const Rule& rule) const {
    Mask plain = mask_of(n_vocab, rule.adjustments.mask());
    std::vector<Candidate> adjusted;
    for (const auto& [token, entry] : rule.adjustments.entries()) {
        if (token < 0 || token >= n_vocab) continue;
        plain[token / kRun] &= ~(1u << token % kRun);
        const float logit = rule.adjustments.apply(token, logits[token]);
        if (logit > -INFINITY) adjusted.push_back({token, logit});
    }

    const bool has_top_k = rule.top_k < size_t(n_vocab);
    std::vector<Candidate> found = gather(*this, plain, has_top_k ? rule.top_k : 1);
    found.insert(found.end(), adjusted.begin(), adjusted.end());
    if (has_top_k || found.empty()) return choose_among(found, rule);

    thread_local std::vector<float> copy;  // fresh pages would cost as much as the draw
    copy_masked(*this, plain, copy);
    for (const Candidate& c : adjusted) copy[c.token] = c.logit;
    const Field field{Contenders(found, rule), copy};
    return draw(field, rule.top_p, rule.top_p < 1 ? field.mass() : 0).candidate.token;
}

}  // namespace qn
