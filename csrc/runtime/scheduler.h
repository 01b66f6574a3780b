// Runs graphs through ggml's scheduler: all but those with our CUDA kernels.
#pragma once

#include <chrono>
#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "base/buffer.h"
#include "runtime/executor.h"

namespace qn {

class Scheduler final : public Executor {
public:
    explicit Scheduler(const Backends& backends) : backends_(backends) {}
    ~Scheduler() override;

    // Plans the memory of the next load from a twin of its graph, which planning spoils. Left to
    // itself, ggml reuses the last plan for any graph with as many nodes, whatever their lifetimes.
    void plan(Builder& twin);

    void load(Builder& builder, bool profile) override;
    void run(const int32_t* positions) override;
    size_t bytes_on(const Device& device) const override;

private:
    bool has_servers() const;
    void reallocate(const std::function<void()>& change);
    void reserve(Builder& twin);
    void assign(const Builder& builder);
    void place_apart(const Device& device, const std::vector<Tensor>& results);
    void write_inputs(const int32_t* positions);
    static bool on_node(Tensor node, bool ask, void* self);

    const Backends& backends_;
    ggml_backend_sched_ptr scheduler_;
    int capacity_ = 0;
    const Builder* builder_ = nullptr;
    Buffer staging_;
    std::map<const Device*, Buffer> apart_;  // results that share their memory with no other
    bool has_run_ = false;
    uint64_t n_frees_when_sent_ = 0;  // see use_remote_memory
    std::set<std::string> warnings_;

    std::unordered_map<Tensor, int> phase_ends_;
    std::chrono::steady_clock::time_point last_end_;
};

}  // namespace qn
