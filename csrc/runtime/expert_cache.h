// Copies of the experts in RAM that steps use most, in the GPUs' spare memory. A model's contexts
// share it, and any thread may call. docs/internals/expert-cache.md has the design.
#pragma once

#include <list>

#include "model/model.h"
#include "runtime/expert_shelf.h"

namespace qn {

class ExpertCache {
public:
    // It starts full, or with nothing at all unless the model's placement caches_experts.
    ExpertCache(const Model& model, const qn_model_options& options);

    // Null for a layer that it does not serve. The result may be used only within run().
    CachedExperts* find(const Mlp& routed);

    // Runs a graph, during which the cache stays as it is. What it used counts at the next
    // end_step().
    void run(const std::function<void()>& graph);
    ExpertCounts end_step();

    // Gives up as much as it takes for the device to spare `bytes`.
    void make_room(const Device& device, size_t bytes);
    // Gives up a little of each device. Returns whether it had any.
    bool give_way();

    size_t bytes_on(const Device& device);
    size_t initial_bytes() const { return initial_bytes_; }

private:
    struct Shelf : ExpertShelf {
        using ExpertShelf::ExpertShelf;
        size_t budget = 0;
    };

    void add_shelves(const Model& model);
    void set_budgets(int64_t bytes);
    void stock(const qn_model_options& options);
    bool shrink(const Device& device);
    void regrow();

    std::mutex mutex_;
    std::list<Shelf> shelves_;
    size_t initial_bytes_ = 0;
    int64_t n_steps_ = 0;
    Couriers couriers_;  // last, as its tasks use the shelves
};

}  // namespace qn
