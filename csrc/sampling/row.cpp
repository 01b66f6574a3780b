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

// To 3e-7, for x <= 0. Below -80 it stays at exp(-80).
float exp_of_nonpositive(float x) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
    const int32_t size = bit_cast<int32_t>(x) & INT32_MAX;
    x = -bit_cast<float>(std::min(size, bit_cast<int32_t>(80.f)));
    const float rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float series =
        1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r / 720)))));
    return bit_cast<float>(bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(rounded) << 23));
}

// Of the tokens in `allowed`, or all if that is empty. A last run that is short is never full.
Mask mask_of(int n_vocab, const Mask& allowed = {}) {
    Mask mask = allowed;
    mask.resize(ceil_div(n_vocab, kRun), allowed.empty() ? ~0u : 0);
    if (n_vocab % kRun) mask.back() &= (1u << n_vocab % kRun) - 1;
    return mask;
}

// Appends the tokens in `mask` whose logits exceed `bar`, or at least the `count` best of them.
void gather(const Row& row, const Mask& mask, float bar, size_t count,
            std::vector<Candidate>& found) {
    for (int first = 0; first < row.n_vocab; first += kRun) {
        const uint32_t word = mask[first / kRun];
        if (!word) continue;
        const float* run = row.logits + first;
        if (first + kRun <= row.n_vocab) {
            int n_above = 0;
            for (int i = 0; i < kRun; ++i) n_above += run[i] > bar;
            if (!n_above) continue;
        }
        for (int i = 0; i < kRun; ++i) {
            if (word >> i & 1 && run[i] > bar) found.push_back({first + i, run[i]});
        }
        if (found.size() / 2 <= count) continue;
        keep_best(found, count);
        bar = found.back().logit;  // later tokens lose a tie
    }
}

// The sum of exp(logit - max) over `mask`, where no logit exceeds max.
double mass_of(const Row& row, const Mask& mask, float max) {
    double sums[kRun] = {};
    for (int first = 0; first < row.n_vocab; first += kRun) {
        const uint32_t word = mask[first / kRun];
        const float* run = row.logits + first;
        if (word == ~0u) {
            for (int i = 0; i < kRun; ++i) sums[i] += exp_of_nonpositive(run[i] - max);
            continue;
        }
        for (int i = 0; i < kRun && word >> i; ++i) {
            if (word >> i & 1) sums[i] += exp_of_nonpositive(run[i] - max);
        }
    }
    return std::accumulate(sums, sums + kRun, 0.0);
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
    std::vector<Candidate> found;
    gather(*this, mask_of(n_vocab), -INFINITY, count, found);
    keep_best(found, count);
    return found;
}

float Row::log_normaliser(float max) const {
    return max + float(std::log(mass_of(*this, mask_of(n_vocab), max)));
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

    thread_local std::vector<Candidate> found;  // megabytes, when nothing is filtered
    const auto find = [&](float bar, size_t count) {
        found.clear();
        gather(*this, plain, bar, count, found);
        found.insert(found.end(), adjusted.begin(), adjusted.end());
    };
    const bool has_top_k = rule.top_k < size_t(n_vocab);
    find(-INFINITY, has_top_k ? rule.top_k : 1);
    if (has_top_k || found.empty()) return choose_among(found, rule);

    // What fails min-p matters only as a part of top-p's total.
    const Pool first(found, rule);
    double total = rule.top_p < 1 ? mass_of(*this, plain, first.best()) : 0;
    for (const Candidate& c : adjusted) total += std::exp(c.logit - first.best());
    find(std::nextafter(first.min_p_bar(), -INFINITY), n_vocab);
    return Pool(found, rule).draw(total).candidate.token;
}

}  // namespace qn
