#include "runtime/engine.h"

#include <algorithm>

#include "base/log.h"
#include "base/support.h"
#include "ops/cpu/tier.h"
#include "ops/portable/tier.h"
#include "runtime/cpu_plan.h"

#ifdef QN_CUDA
#include "ops/cuda/gpu.h"
#include "ops/cuda/tier.h"
#include "runtime/cuda/runner.h"
#endif

namespace qn {
namespace {

bool has_cuda_tier([[maybe_unused]] const Device& device) {
#ifdef QN_CUDA
    return device.kind == DeviceKind::cuda && cuda::has_kernels_for(device.index);
#else
    return false;
#endif
}

bool needs_another_device(const Builder& builder) {
    return std::any_of(builder.nodes().begin(), builder.nodes().end(),
                       [&](const Builder::Node& node) {
                           return node.kind == Builder::Kind::stock &&
                                  !is_supported(*builder.phase_of(node).device, node.tensor);
                       });
}

}  // namespace

Engine::Engine(const std::vector<const Device*>& devices, qn_kernels kernels, int n_threads,
               Whereabouts weights)
    : n_threads_(n_threads), weights_(std::move(weights)) {
    require_count("n_threads", n_threads, GGML_MAX_N_THREADS);
    for (const Device* device : devices) {
        ggml_backend_ptr handle(ggml_backend_dev_init(device->handle, nullptr));
        if (!handle)
            throw Error(QN_DEVICE_ERROR, "Cannot start ", device->name, ": ",
                        take_library_errors());
        backends_.push_back({device, std::move(handle)});
    }
    ggml_threadpool_params pool = ggml_threadpool_params_default(n_threads);
    thread_pool_.reset(ggml_threadpool_new(&pool));
    ggml_backend_cpu_set_n_threads(backends_.back().handle.get(), n_threads);
    ggml_backend_cpu_set_threadpool(backends_.back().handle.get(), thread_pool_.get());

    const auto own = [&](std::unique_ptr<Tier> tier) {
        return owned_tiers_.emplace_back(std::move(tier)).get();
    };
    tiers_.portable = own(std::make_unique<portable::PortableTier>(kernels));
    if (kernels != QN_KERNELS_AUTO) return;
    tiers_.tuned[devices.back()] = own(std::make_unique<cpu::CpuTier>());
#ifdef QN_CUDA
    const std::vector<const Device*> gpus(devices.begin(), devices.end() - 1);
    if (gpus.empty()) return;
    for (const Device* gpu : gpus) {
        if (has_cuda_tier(*gpu)) continue;
        if (gpu->kind == DeviceKind::cuda) {
            log(QN_LOG_WARNING, join(gpu->name,
                                     " is below compute capability 8.0, so all of the model's GPUs "
                                     "run the slower portable kernels. Name only newer GPUs as its "
                                     "devices to get the tuned ones."));
        }
        return;
    }
    cuda_runner_ = cuda::make_runner(backends_);
    for (const Device* gpu : gpus) {
        cuda::select_gpu(gpu->index);
        tiers_.tuned[gpu] = own(std::make_unique<cuda::CudaTier>(gpu->index));
    }
#endif
}

const char* Engine::tuned_name(const Device& device) {
    return device.is_cpu() ? cpu::CpuTier().name() : has_cuda_tier(device) ? "cuda" : "";
}

bool Engine::can_cache([[maybe_unused]] const Device& device,
                       [[maybe_unused]] const ExpertWeights& w) {
#ifdef QN_CUDA
    return has_cuda_tier(device) &&
           cuda::CudaTier::takes_experts(w.routed, int(w.routed.up->ne[2]), w.n_used);
#else
    return false;
#endif
}

bool Engine::reads_pages(const Device& device, const AttentionHeads& heads) const {
    const auto tier = tiers_.tuned.find(&device);
    return tier != tiers_.tuned.end() && tier->second->reads_pages(heads);
}

bool Engine::can_run(const Builder& builder) const {
    return !cuda_runner_ || !needs_another_device(builder);
}

void Engine::drop_cuda_tiers() {
    for (size_t gpu = 0; gpu + 1 < backends_.size(); ++gpu)
        tiers_.tuned.erase(backends_[gpu].device);
    cuda_runner_.reset();
}

Graph Engine::lower(const Step& step, size_t max_nodes, qn_inspect_mode mode,
                    const Description& describe) const {
    Graph graph{std::make_unique<Builder>(step, n_threads_, max_nodes),
                Notes(step, mode == QN_INSPECT_TRACE),
                {}};
    WeightPlacer placer(*graph.builder, weights_, tiers_, graph.notes);
    Ops ops(*graph.builder, tiers_, placer, graph.notes);
    describe(*graph.builder, ops);
    return graph;
}

Graph Engine::build(const Step& step, size_t max_nodes, qn_inspect_mode mode, bool is_small,
                    const Description& describe) {
    GraphMemory& memory = is_small ? small_memory_ : large_memory_;
    if (!is_small) memory.forget_graphs();
    const auto lower_and_place = [&] {
        Graph graph = lower(step, max_nodes, mode, describe);
        memory.place_leaves(*graph.builder);
        return graph;
    };
    const bool profile = mode == QN_INSPECT_PROFILE;
    Graph graph = lower_and_place();
    if (!can_run(*graph.builder)) {
        throw Error(QN_DEVICE_ERROR,
                    "The GPU cannot run one of this step's ops beside the tuned kernels. Use "
                    "kernels=\"portable\".");
    } else if (cuda_runner_) {
#ifdef QN_CUDA
        graph.plan = cuda_runner_->plan(memory, *graph.builder, profile, is_small);
#endif
    } else if (backends_.size() == 1 && !profile && !needs_another_device(*graph.builder)) {
        graph.plan = std::make_shared<CpuPlan>(backends_.back(), memory, *graph.builder);
    } else {
        if (!is_small && !large_plan_) large_plan_ = std::make_shared<GgmlPlan>(backends_, memory);
        const auto plan = is_small ? std::make_shared<GgmlPlan>(backends_, memory) : large_plan_;
        plan->plan(*graph.builder);
        graph = lower_and_place();
        plan->load(*graph.builder, profile);
        graph.plan = plan;
    }
    graph.memory = &memory;
    graph.memory_version = memory.version();
    ++n_builds_;
    return graph;
}

size_t Engine::bytes_on(const Device& device) const {
    return small_memory_.bytes_on(device) + large_memory_.bytes_on(device) +
           (large_plan_ ? large_plan_->bytes_on(device) : 0);
}

}  // namespace qn
