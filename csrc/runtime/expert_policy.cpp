#include "runtime/expert_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qn {
namespace {

// A narrow link carries an eighth of the misses in the time that the CPU multiplies them all.
constexpr double kMovesPerMiss = 1.0 / 8;
// Of those moves, where the past says nothing about the next choice. They only cost bandwidth.
constexpr double kLeastShare = 1.0 / 16;

}  // namespace

ExpertPolicy::ExpertPolicy(int n_experts, int steady_moves)
    : steady_moves_(steady_moves), slots_(n_experts, kNone), scores_(n_experts) {}

void ExpertPolicy::resize(int n_slots) {
    for (int slot = n_slots; slot < this->n_slots(); ++slot) {
        if (experts_[slot] != kNone) slots_[experts_[slot]] = kNone;
    }
    experts_.resize(n_slots, kNone);
}

ExpertPolicy::Move ExpertPolicy::assign(int expert, int slot) {
    const int evicted = experts_[slot];
    if (evicted != kNone) slots_[evicted] = kNone;
    experts_[slot] = expert, slots_[expert] = slot;
    return {expert, slot, evicted};
}

float ExpertPolicy::score_in(int slot) const {
    return experts_[slot] == kNone ? -INFINITY : scores_[experts_[slot]];
}

// Returns how far their scores were above the average, as a share of it.
double ExpertPolicy::count(const std::vector<int>& used) {
    constexpr float kLargestUse = 0x1p20f;
    if ((use_ *= std::exp2(1.f / kHalfLife)) > kLargestUse) {
        for (float& score : scores_) score = score < 1 ? 0 : score / kLargestUse;
        use_ /= kLargestUse;
        total_ = std::accumulate(scores_.begin(), scores_.end(), 0.0);
    }
    const double expected = total_ / double(scores_.size()) * double(used.size());
    double found = 0;
    for (const int expert : used) found += scores_[expert], scores_[expert] += use_;
    total_ += double(use_) * double(used.size());
    return expected > 0 ? found / expected - 1 : 0;
}

std::vector<ExpertPolicy::Move> ExpertPolicy::step(const std::vector<int>& used) {
    const double locality = count(used);
    std::vector<int> misses;
    std::copy_if(used.begin(), used.end(), std::back_inserter(misses),
                 [&](int expert) { return slots_[expert] == kNone; });
    if (misses.empty()) return {};
    const bool has_room = std::count(experts_.begin(), experts_.end(), kNone) > 0;
    const double wanted = (steady_moves_ + kMovesPerMiss * double(misses.size())) *
                          (has_room ? 1 : std::clamp(locality, kLeastShare, 1.0));
    const size_t n_moves = std::min({size_t(std::ceil(wanted)), misses.size(), experts_.size()});

    std::partial_sort(misses.begin(), misses.begin() + n_moves, misses.end(), [&](int a, int b) {
        return std::pair(-scores_[a], a) < std::pair(-scores_[b], b);
    });
    std::vector<std::pair<float, int>> victims(experts_.size());
    for (int slot = 0; slot < n_slots(); ++slot) victims[slot] = {score_in(slot), slot};
    std::partial_sort(victims.begin(), victims.begin() + n_moves, victims.end());

    std::vector<Move> moves;
    for (size_t i = 0; i < n_moves && scores_[misses[i]] > victims[i].first + use_; ++i)
        moves.push_back(assign(misses[i], victims[i].second));
    return moves;
}

}  // namespace qn
