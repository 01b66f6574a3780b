// Builds graphs for a set of devices and runs them. It holds the last one built.
#pragma once

#include <ggml-cpu.h>

#include <memory>

#include "base/buffer.h"
#include "ops/ops.h"
#include "runtime/scheduler.h"

namespace qn {

class Engine {
public:
    // `devices` ends with the CPU.
    Engine(const std::vector<const Device*>& devices, qn_kernels kernels, int n_threads,
           decltype(Tiers::device_of) device_of);

    // The name of the tuned tier that the device has in this build, or "".
    static const char* tuned_name(const Device& device);

    // Replaces the graph with the one that `describe` makes, in at most `max_nodes`. That may be
    // called more than once; the last call's tensors are the ones that count.
    using Description = std::function<void(Builder&, Ops&)>;
    void build(const Batch& batch, size_t max_nodes, qn_inspect_mode mode,
               const Description& describe);

    void run(const int32_t* positions) { executor_->run(positions); }

    // Null before the first build and after a failed one.
    const Builder* builder() const { return executor_ ? builder_.get() : nullptr; }
    const Notes& notes() const { return notes_; }
    const std::vector<Measured>& measured() const { return executor_->measured(); }
    const Backends& backends() const { return backends_; }
    int n_builds() const { return n_builds_; }
    size_t bytes_on(const Device& device) const;

private:
    struct FreeThreadPool {
        void operator()(ggml_threadpool* pool) const { ggml_threadpool_free(pool); }
    };

    void allocate_leaves(Builder& builder);

    int n_threads_;
    std::unique_ptr<ggml_threadpool, FreeThreadPool> thread_pool_;
    Backends backends_;
    std::vector<std::unique_ptr<Tier>> owned_tiers_;
    Tiers tiers_;
    std::map<const Device*, Buffer> leaves_;  // the workspace, then inputs and scratch

    std::unique_ptr<Builder> builder_;
    Notes notes_;
    int n_builds_ = 0;

    Scheduler scheduler_{backends_};
    std::unique_ptr<Executor> cuda_runner_;
    Executor* executor_ = nullptr;
};

}  // namespace qn
