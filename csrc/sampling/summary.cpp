// The candidates that surely outrank all other tokens are the pool. Usually it holds all that top-k
// keeps. If not, the rest of the ranking is known only within bounds, and a token is chosen if it
// wins at both ends of them.
#include "sampling/summary.h"

#include <algorithm>
#include <cstring>

namespace qn {
namespace {

constexpr double kMassError = 1e-4;  // relative: a device's exponentials, and the bins' fixed point
constexpr double kEdgeError = 0.01;  // in bins

struct Bounds {
    double low, high;
};

size_t count_in(const TailBin& bin) { return size_t(bin.tally >> TailBin::kMassBits); }
int32_t token_of(const TailBin& bin) { return int32_t(~uint32_t(bin.best)); }

float score_of(const TailBin& bin) {
    const auto key = uint32_t(bin.best >> 32);
    const uint32_t bits = key >> 31 ? key & INT32_MAX : ~key;
    float score;
    std::memcpy(&score, &bits, sizeof score);
    return score;
}

// A token that no other outside the candidates outranks, once adjusted.
Candidate ceiling_of(const Summary& s, const Adjustments& adjustments) {
    const Candidate *first = s.candidates, *end = first + s.count;
    Candidate ceiling = *std::max_element(first, end, is_better);
    if (s.count == s.n_vocab) return {INT32_MAX, -INFINITY};
    if (!adjustments.can_raise()) return ceiling;
    for (const auto& entry : adjustments.entries()) {
        const Candidate raised{entry.first, adjustments.apply(entry.first, s.header.floor)};
        const auto is_it = [&](const Candidate& c) { return c.token == raised.token; };
        if (is_better(raised, ceiling) && std::none_of(first, end, is_it)) ceiling = raised;
    }
    return ceiling;
}

// The bins, as a continuation of the pool's ranking. They hold raw logits, so any adjusted token
// may be missing from them or count too much, and under a mask they are upper bounds only.
class Tail {
public:
    Tail(const Summary& summary, const Rule& rule, const Contenders& pool, size_t pool_size,
         double pool_mass)
        : s_(summary),
          rule_(rule),
          pool_(pool),
          pool_size_(pool_size),
          pool_mass_(pool_mass),
          floor_mass_(std::exp(double(summary.header.floor) - pool.best)),
          n_moved_(rule.adjustments.entries().size()),
          is_masked_(!rule.adjustments.mask().empty()) {}

    // The mass of all that top-k keeps.
    Bounds total() const {
        double low = pool_mass_, high = pool_mass_;
        walk([&](int, const Place& before, const Place& after) {
            if (!is_masked_ && after.rank + n_moved_ <= rule_.top_k) low = after.mass;
            high = after.mass;
            return is_masked_ || before.rank < rule_.top_k + n_moved_;
        });
        return {std::max(pool_mass_, least(low)), most(high)};
    }

    struct Leader {
        int32_t token = -1;
        float score = -INFINITY;
        bool is_kept = false;  // for sure
    };

    // The best scored of the tokens that may be kept.
    Leader leader(const Bounds& total) const {
        const bool has_top_p = rule_.top_p < 1;
        const double bar_depth = (double(s_.header.floor) - pool_.min_p_bar) / s_.header.bin_width;
        Leader leader;
        walk([&](int b, const Place& before, const Place& after) {
            if (b - kEdgeError > bar_depth) return false;
            if (!is_masked_ && before.rank >= rule_.top_k + n_moved_) return false;
            if (!is_masked_ && has_top_p && least(before.mass) >= rule_.top_p * total.high)
                return false;
            const TailBin& bin = s_.bins[b];
            if (after.rank == before.rank || score_of(bin) < leader.score) return true;
            const double bottom = b + 1 < TailBin::kPerRow ? b + 1 + kEdgeError : INFINITY;
            leader = {token_of(bin), score_of(bin),
                      bottom <= bar_depth && after.rank + n_moved_ <= rule_.top_k &&
                          (!has_top_p || most(after.mass) < rule_.top_p * total.low)};
            return true;
        });
        leader.score += (s_.header.floor - pool_.best) * rule_.draw.coldness;
        leader.is_kept = leader.is_kept && !rule_.adjustments.entries().count(leader.token) &&
                         rule_.adjustments.apply(leader.token, 0) == 0;
        return leader;
    }

private:
    struct Place {
        size_t rank;
        double mass;
    };

    // Calls visit(bin, what ranks above it, the same with it) until that returns false.
    template <class Visit>
    void walk(const Visit& visit) const {
        const double step = std::exp(-double(s_.header.bin_width));
        double unit = floor_mass_ * TailBin::kMassUnit;
        Place before{pool_size_, pool_mass_};
        for (int b = 0; b < TailBin::kPerRow; ++b, unit *= step) {
            const auto units = int64_t(s_.bins[b].tally & ((1ull << TailBin::kMassBits) - 1));
            const Place after{before.rank + count_in(s_.bins[b]),
                              before.mass + double(units) * unit};
            if (!visit(b, before, after)) return;
            before = after;
        }
    }

    double least(double mass) const { return mass * (1 - kMassError) - n_moved_ * floor_mass_; }
    double most(double mass) const { return mass * (1 + kMassError) + n_moved_ * floor_mass_; }

    const Summary& s_;
    const Rule& rule_;
    const Contenders& pool_;
    size_t pool_size_;
    double pool_mass_, floor_mass_;
    size_t n_moved_;
    bool is_masked_;
};

// At least the mass of the tokens outside the pool that top-k keeps.
double most_mass_outside(const Summary& s, const Rule& rule, const Contenders& pool,
                         size_t pool_size, const Candidate& ceiling) {
    double raw = s.header.mass * (1 + kMassError);
    for (int i = 0; i < s.count; ++i) raw -= std::exp(s.candidates[i].logit - s.header.max);
    raw *= std::exp(double(s.header.max) - pool.best);
    const double each = std::exp(double(ceiling.logit) - pool.best);
    const size_t room = std::min(rule.top_k, size_t(s.n_vocab)) - pool_size;
    const size_t n_moved = rule.adjustments.entries().size() + (s.count - pool_size);
    return std::min(double(room) * each, raw + double(n_moved) * each);
}

}  // namespace

Summary Summary::of_row(const char* data, const SummaryLayout& layout, int row, int n_vocab,
                        const DrawRequest& request) {
    return {n_vocab,
            layout.count,
            *reinterpret_cast<const RowHeader*>(data + layout.header(row)),
            reinterpret_cast<const Candidate*>(data + layout.candidates(row)),
            request,
            request.coldness ? reinterpret_cast<const TailBin*>(data + layout.bins(row)) : nullptr};
}

std::optional<int32_t> Summary::choose(const Rule& rule) const {
    const Candidate ceiling = ceiling_of(*this, rule.adjustments);
    thread_local std::vector<Candidate> tokens, strays;
    tokens.clear(), strays.clear();
    for (int i = 0; i < count; ++i) {
        const auto [token, raw] = candidates[i];
        const Candidate c{token, rule.adjustments.apply(token, raw)};
        if (c.logit > -INFINITY) (is_better(ceiling, c) ? strays : tokens).push_back(c);
    }
    if (tokens.size() >= rule.top_k || ceiling.logit == -INFINITY)
        return choose_among(tokens, rule);
    if (tokens.empty()) return std::nullopt;

    const Contenders pool(tokens, rule);
    const double mass = pool.mass();
    const Tail tail(*this, rule, pool, tokens.size(), mass);
    const bool has_bins = bins && request == rule.draw && ceiling.logit <= header.floor;
    const Bounds total =
        has_bins
            ? tail.total()
            : Bounds{mass, mass + most_mass_outside(*this, rule, pool, tokens.size(), ceiling)};

    const Winner winner = draw(pool, rule.top_p, total.high);
    std::optional<int32_t> choice;
    if (winner.mass_above == 0 || winner.mass_above < rule.top_p * total.low)
        choice = winner.candidate.token;
    const bool nucleus_is_inside = rule.top_p < 1 && mass >= rule.top_p * total.high;
    if (nucleus_is_inside || ceiling.logit < pool.min_p_bar) return choice;
    if (!has_bins) return std::nullopt;

    const Tail::Leader leader = tail.leader(total);
    const float lead = std::max(winner.score, leader.score);
    for (const Candidate& stray : strays) {
        if (stray.logit >= pool.min_p_bar && pool.score(stray) >= lead) return std::nullopt;
    }
    if (winner.score > leader.score) return choice;
    return leader.is_kept ? std::optional(leader.token) : std::nullopt;
}

}  // namespace qn
