// Decides which experts a cache holds. It sees only their uses and no clock, so the same steps lead
// to the same decisions.
#pragma once

#include <vector>

namespace qn {

// An expert's score counts the steps that used it, and halves over kHalfLife steps. A miss takes
// the place of the lowest score if it is clearly higher.
class ExpertPolicy {
public:
    static constexpr int kNone = -1;
    static constexpr int kHalfLife = 128;

    struct Move {
        int expert, slot;
        int evicted;  // or kNone
    };

    // A step may always ask for `steady_moves`, and for more the more it misses.
    ExpertPolicy(int n_experts, int steady_moves);

    int n_slots() const { return int(experts_.size()); }
    int slot_of(int expert) const { return slots_[expert]; }
    int expert_in(int slot) const { return experts_[slot]; }

    // New slots are empty, and experts in those that go are forgotten.
    void resize(int n_slots);
    Move assign(int expert, int slot);

    // `used` names each expert once. The moves that it returns are in effect.
    std::vector<Move> step(const std::vector<int>& used);

private:
    double count(const std::vector<int>& used);
    float score_in(int slot) const;

    int steady_moves_;
    std::vector<int> slots_, experts_;
    std::vector<float> scores_;
    float use_ = 1;  // it grows instead of all scores shrinking
    double total_ = 0;
};

}  // namespace qn
