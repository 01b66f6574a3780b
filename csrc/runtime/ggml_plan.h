// Runs a graph through ggml's scheduler, which owns its results. It can be given one graph after
// another, and keeps its buffers.
#pragma once

#include <chrono>
#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "runtime/graph_memory.h"

namespace qn {

class GgmlPlan final : public Plan {
public:
    // `memory` holds the graphs' leaves.
    GgmlPlan(const Backends& backends, GraphMemory& memory)
        : backends_(backends), memory_(memory) {}
    ~GgmlPlan() override;

    // Plans the memory of the next load from a twin of its graph, which planning spoils. Left to
    // itself, ggml reuses the last plan for any graph with as many nodes, whatever their lifetimes.
    void plan(Builder& twin);

    void load(Builder& builder, bool profile);
    void run() override;
    size_t bytes_on(const Device& device) const override;
    size_t own_bytes() const override;

private:
    bool has_servers() const;
    void reallocate(const std::function<void()>& change);
    void reserve(Builder& twin);
    void assign(const Builder& builder);
    void place_apart(const Device& device, const std::vector<Tensor>& results);
    static bool on_node(Tensor node, bool ask, void* self);

    const Backends& backends_;
    GraphMemory& memory_;
    ggml_backend_sched_ptr scheduler_;
    int capacity_ = 0;
    const Builder* builder_ = nullptr;
    std::map<const Device*, Buffer> apart_;  // results that share their memory with no other
    bool has_run_ = false;
    uint64_t n_frees_when_sent_ = 0;  // see use_remote_memory
    std::set<std::string> warnings_;

    std::unordered_map<Tensor, int> phase_ends_;
    std::chrono::steady_clock::time_point last_end_;
};

}  // namespace qn
