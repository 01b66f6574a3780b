// The expert cache's decisions and copies, with RAM standing in for a GPU.
#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "harness.h"
#include "runtime/expert_shelf.h"

using namespace qn;
using namespace qn::test;

namespace {

constexpr int kExperts = 512, kUsed = 10;

// Distinct experts, of which the i-th from `favourite` on has odds of (i + 1)^-exponent.
class Router {
public:
    explicit Router(double exponent)
        : ranks_(kExperts, 0, kExperts, [=](double x) { return std::pow(x + 0.5, -exponent); }) {}

    std::vector<int> choose(int favourite) {
        std::set<int> chosen;
        while (chosen.size() < kUsed) chosen.insert((favourite + ranks_(random_)) % kExperts);
        return {chosen.begin(), chosen.end()};
    }

private:
    std::mt19937 random_;
    std::discrete_distribution<int> ranks_;
};

struct Outcome {
    double hit_rate, moves;  // of a step
};

Outcome play(ExpertPolicy& policy, Router& router, int favourite, int n_steps) {
    double hits = 0, moves = 0;
    for (int step = 0; step < n_steps; ++step) {
        const std::vector<int> used = router.choose(favourite);
        for (const int expert : used) hits += policy.slot_of(expert) != ExpertPolicy::kNone;
        moves += double(policy.step(used).size());
    }
    return {hits / (kUsed * n_steps), moves / n_steps};
}

ExpertPolicy quarter_full() {
    ExpertPolicy policy(kExperts, 1);
    policy.resize(kExperts / 4);
    for (int slot = 0; slot < policy.n_slots(); ++slot) policy.assign(slot, slot);
    return policy;
}

}  // namespace

QN_TEST(the_policy_follows_a_text_from_topic_to_topic) {
    ExpertPolicy policy = quarter_full();
    Router router(1.2);
    // Long enough for the scores to be rescaled.
    for (const int favourite : {300, 100, 400, 200}) {
        const Outcome first = play(policy, router, favourite, 200);
        const Outcome then = play(policy, router, favourite, 800);
        expect(then.hit_rate > 0.78 && then.hit_rate > first.hit_rate, "it finds the favourites");
        expect(then.moves < 0.3, "and then it moves few");
    }
}

QN_TEST(the_policy_moves_little_without_locality) {
    ExpertPolicy policy = quarter_full();
    Router router(0);
    const Outcome outcome = play(policy, router, 0, 2000);
    expect(std::abs(outcome.hit_rate - 0.25) < 0.02, "it hits by its size");
    expect(outcome.moves < 1.1, "a step moves one of its seven misses at most");
}

QN_TEST(a_shelf_shows_only_whole_experts_and_the_same_in_every_run) {
    const ggml_context_ptr ctx = make_context(6);
    std::vector<std::vector<float>> data;
    const auto experts = [&](int n_in, int n_out) {
        Tensor t = ggml_new_tensor_3d(ctx.get(), GGML_TYPE_F32, n_in, n_out, kExperts);
        t->data = data.emplace_back(uniform(ggml_nelements(t))).data();
        return t;
    };
    const std::vector<Mlp> layers{{experts(8, 5), experts(8, 5), experts(5, 8)},
                                  {experts(8, 5), experts(8, 5), experts(5, 8)}};
    const auto run = [&] {
        ExpertShelf shelf(cpu_device(), layers);
        Couriers couriers{Buffer::zeroed(cpu_device(), Couriers::kCount * shelf.slot_bytes(), "")};
        const size_t budget = shelf.full_bytes() / 8;
        expect(shelf.grow(budget) && !shelf.grow(budget) && shelf.bytes() == budget, "its size");
        for (int slot = 0; slot < shelf.n_slots(); ++slot)
            shelf.stock(slot, couriers.staging.base());

        Router router(1.2);
        std::vector<int> hits;
        bool are_whole = true;
        for (int step = 0; step < 400; ++step) {
            if (step == 200) shelf.shrink();
            if (step == 210) shelf.grow(budget);
            for (const Mlp& routed : layers) {
                CachedExperts& cached = *shelf.find(routed);
                for (const int expert : router.choose(100 + step / 100 * 100))
                    ++cached.uses[expert];
                for (int e = 0; e < kExperts; ++e) {
                    for (const auto part : {&Mlp::gate, &Mlp::up, &Mlp::down}) {
                        are_whole &= !cached.places[e] ||
                                     !std::memcmp(row<char>(cached.blank.*part) + cached.places[e],
                                                  row(routed.*part, 0, e), (routed.*part)->nb[2]);
                    }
                }
            }
            ExpertCounts counts;
            shelf.end_step(couriers, counts);
            are_whole &= counts.uses == 2 * kUsed;
            hits.push_back(counts.hits);
        }
        expect(are_whole, "every place holds its expert");
        return hits;
    };
    const std::vector<int> hits = run();
    const auto total = [&](int first, int end) {
        return std::accumulate(hits.begin() + first, hits.begin() + end, 0);
    };
    expect(total(200, 211 + ExpertShelf::kDelay - 1) == 0, "nothing is there before its time");
    expect(total(380, 400) > 20 * kUsed, "most uses hit again");
    expect(run() == hits, "a second run hits the same");
}
