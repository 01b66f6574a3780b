// Runs graphs through ggml's scheduler: all but those with our CUDA kernels.
#pragma once

#include <chrono>
#include <set>
#include <string>
#include <unordered_map>

#include "runtime/executor.h"

namespace qn {

class Scheduler final : public Executor {
public:
    explicit Scheduler(const Backends& backends) : backends_(backends) {}

    // Plans the memory of the next load from a twin of its graph, which planning spoils. Left to
    // itself, ggml reuses the last plan for any graph with as many nodes, whatever their lifetimes.
    void plan(Builder& twin);

    void load(Builder& builder, bool profile) override;
    void run(const int32_t* positions) override;
    size_t bytes_on(const Device& device) const override;

private:
    void assign(const Builder& builder);
    static bool on_node(Tensor node, bool ask, void* self);

    const Backends& backends_;
    ggml_backend_sched_ptr scheduler_;
    int capacity_ = 0;
    const Builder* builder_ = nullptr;
    std::vector<char> staging_;
    std::set<std::string> warnings_;

    std::unordered_map<Tensor, int> phase_ends_;
    std::chrono::steady_clock::time_point last_end_;
};

}  // namespace qn
