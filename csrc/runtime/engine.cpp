#include "runtime/engine.h"

#include <algorithm>

#include "base/log.h"
#include "base/support.h"
#include "ops/cpu/tier.h"
#include "ops/portable/tier.h"

#ifdef QN_CUDA
#include "ops/cuda/gpu.h"
#include "ops/cuda/tier.h"
#include "runtime/cuda/runner.h"
#endif

namespace qn {
namespace {

constexpr size_t kWorkspaceAlignment = 256;

bool has_cuda_tier([[maybe_unused]] const Device& device) {
#ifdef QN_CUDA
    return device.kind == DeviceKind::cuda && cuda::has_kernels_for(device.index);
#else
    return false;
#endif
}

// Our runner, unlike ggml's scheduler, cannot hand a node that its GPU refuses to the CPU.
bool suits_cuda_runner(const Builder& builder) {
    return std::none_of(builder.nodes().begin(), builder.nodes().end(),
                        [&](const Builder::Node& node) {
                            const Device& device = *builder.phase_of(node).device;
                            return node.kind == Builder::Kind::stock && !device.is_cpu() &&
                                   !is_supported(device, node.tensor);
                        });
}

}  // namespace

Engine::Engine(const std::vector<const Device*>& devices, qn_kernels kernels, int n_threads,
               decltype(Tiers::device_of) device_of)
    : n_threads_(n_threads) {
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
    tiers_.device_of = std::move(device_of);
    tiers_.portable = own(std::make_unique<portable::PortableTier>(kernels));
    if (kernels != QN_KERNELS_AUTO) return;
    tiers_.tuned[devices.back()] = own(std::make_unique<cpu::CpuTier>());
#ifdef QN_CUDA
    const std::vector<const Device*> gpus(devices.begin(), devices.end() - 1);
    if (gpus.empty() ||
        !std::all_of(gpus.begin(), gpus.end(), [](auto* gpu) { return has_cuda_tier(*gpu); }))
        return;
    cuda_runner_ = cuda::make_runner(backends_, n_threads);
    for (const Device* gpu : gpus) {
        cuda::select_gpu(gpu->index);
        tiers_.tuned[gpu] = own(std::make_unique<cuda::CudaTier>(gpu->index));
    }
#endif
}

const char* Engine::tuned_name(const Device& device) {
    return device.is_cpu() ? cpu::CpuTier().name() : has_cuda_tier(device) ? "cuda" : "";
}

void Engine::build(const Batch& batch, size_t max_nodes, qn_inspect_mode mode,
                   const Description& describe) {
    const auto lower = [&](const Tiers& tiers) {
        builder_ = std::make_unique<Builder>(batch, n_threads_, max_nodes);
        notes_ = {{}, mode == QN_INSPECT_TRACE, {}};
        Ops ops(*builder_, tiers, notes_);
        describe(*builder_, ops);
    };
    executor_ = nullptr;
    Executor* executor = cuda_runner_.get();
    if (executor) lower(tiers_);
    if (!executor || !suits_cuda_runner(*builder_)) {
        Tiers tiers = tiers_;
        for (size_t gpu = 0; gpu + 1 < backends_.size(); ++gpu)
            tiers.tuned.erase(backends_[gpu].device);
        lower(tiers);
        allocate_leaves(*builder_);
        scheduler_.plan(*builder_);
        lower(tiers);
        executor = &scheduler_;
    }
    allocate_leaves(*builder_);
    executor->load(*builder_, mode == QN_INSPECT_PROFILE);
    executor_ = executor;
    ++n_builds_;
}

void Engine::allocate_leaves(Builder& builder) {
    std::map<const Device*, void*> workspaces;
    for (const auto& [device, needs] : builder.needs()) {
        const ggml_backend_buffer_type_t type = device->buffer_type();
        const size_t unit = std::max(kWorkspaceAlignment, ggml_backend_buft_get_alignment(type));
        const size_t front = round_up(needs.workspace_bytes, unit) + unit;
        const size_t bytes = front + Buffer::size_for(type, needs.leaves);
        Buffer& buffer = leaves_[device];
        buffer.reserve(*device, type, bytes,
                       join("a micro-batch of ", builder.batch().size(), " tokens"));
        ggml_backend_buffer_reset(buffer.get());
        buffer.place(needs.leaves, front);
        workspaces[device] =
            reinterpret_cast<void*>(round_up(uintptr_t(buffer.base()), uintptr_t(unit)));
    }
    for (Builder::Node& node : builder.nodes())
        node.workspace = workspaces[builder.phase_of(node).device];
}

size_t Engine::bytes_on(const Device& device) const {
    const auto leaves = leaves_.find(&device);
    return (leaves == leaves_.end() ? 0 : leaves->second.size()) + scheduler_.bytes_on(device) +
           (cuda_runner_ ? cuda_runner_->bytes_on(device) : 0);
}

}  // namespace qn
