// Builds graphs for a set of devices.
#pragma once

#include <ggml-cpu.h>

#include <memory>

#include "runtime/ggml_plan.h"
#include "runtime/notes.h"
#include "runtime/placer.h"

namespace qn {
namespace cuda {
class Runner;
}

// It must not outlive its engine.
struct Graph {
    std::unique_ptr<Builder> builder;
    Notes notes;
    std::shared_ptr<Plan> plan;
    const GraphMemory* memory = nullptr;
    uint64_t memory_version = 0;

    // A later build may take a graph's memory away.
    bool can_run() const { return memory && memory->version() == memory_version; }
    void run() const { plan->run(); }
};

class Engine {
public:
    // `devices` ends with the CPU.
    Engine(const std::vector<const Device*>& devices, qn_kernels kernels, int n_threads,
           Whereabouts weights);

    // The name of the tuned tier that the device has in this build, or "".
    static const char* tuned_name(const Device& device);

    // Whether that tier can multiply these experts from a cache.
    static bool can_cache(const Device& device, const ExpertWeights& w);

    bool reads_pages(const Device& device, const AttentionHeads& heads) const;

    // Makes a graph's nodes. It may be called more than once; the last call's tensors count.
    using Description = std::function<void(Builder&, Ops&)>;

    // A graph that cannot run, to look at.
    Graph lower(const Step& step, size_t max_nodes, qn_inspect_mode mode,
                const Description& describe) const;

    // Our CUDA runner, unlike ggml's scheduler, cannot hand a node that its GPU refuses to the CPU.
    bool can_run(const Builder& builder) const;
    void drop_cuda_tiers();

    // A small graph can run until a larger one of its kind is built. Any other ends the last one
    // that was not small, and reuses its memory.
    Graph build(const Step& step, size_t max_nodes, qn_inspect_mode mode, bool is_small,
                const Description& describe);

    const Backends& backends() const { return backends_; }
    int n_builds() const { return n_builds_; }
    // Without what small graphs' plans own.
    size_t bytes_on(const Device& device) const;

private:
    struct FreeThreadPool {
        void operator()(ggml_threadpool* pool) const { ggml_threadpool_free(pool); }
    };

    int n_threads_;
    Whereabouts weights_;
    std::unique_ptr<ggml_threadpool, FreeThreadPool> thread_pool_;
    Backends backends_;
    std::vector<std::unique_ptr<Tier>> owned_tiers_;
    Tiers tiers_;
    int n_builds_ = 0;

    GraphMemory small_memory_{backends_, /*grows_ahead=*/true};
    GraphMemory large_memory_{backends_, /*grows_ahead=*/false};
    std::shared_ptr<GgmlPlan> large_plan_;
    std::shared_ptr<cuda::Runner> cuda_runner_;
};

}  // namespace qn
