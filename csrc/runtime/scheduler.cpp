#include "runtime/scheduler.h"

#include <map>
#include <utility>

#include "base/buffer.h"
#include "base/log.h"
#include "base/support.h"

namespace qn {

void Scheduler::plan(Builder& twin) {
    builder_ = nullptr;
    if (const int size = ggml_graph_size(twin.graph()); size > capacity_) {
        std::vector<ggml_backend_t> handles;
        for (const Backend& backend : backends_) handles.push_back(backend.handle.get());
        scheduler_.reset();
        capacity_ = 0;
        // It indexes leaves as well as nodes, and reserves address space for 60 copies of each.
        require_host_memory(2 * size_t(size) * 64 * ggml_tensor_overhead(), "a graph");
        scheduler_.reset(ggml_backend_sched_new(handles.data(), nullptr, int(handles.size()),
                                                2 * size,
                                                /*parallel=*/false, /*op_offload=*/false));
        capacity_ = size;
    }
    assign(twin);
    take_library_errors();
    if (!ggml_backend_sched_reserve(scheduler_.get(), twin.graph())) {
        scheduler_.reset();
        capacity_ = 0;
        throw step_too_large(twin.batch());
    }
}

void Scheduler::assign(const Builder& builder) {
    ggml_backend_sched_reset(scheduler_.get());
    for (const Builder::Node& node : builder.nodes()) {
        if (node.kind == Builder::Kind::view) continue;
        const Device* device = builder.phase_of(node).device;
        if (node.kind == Builder::Kind::stock && !is_supported(*device, node.tensor)) {
            const std::string what =
                join(ggml_op_desc(node.tensor), " on ", ggml_type_name(node.tensor->src[0]->type),
                     " in ", builder.phase_of(node).name);
            if (device->is_cpu() || node.tensor->view_src) {
                throw Error(QN_DEVICE_ERROR, device->name, " cannot run ", what, '.');
            }
            if (warnings_.insert(what).second) {
                log(QN_LOG_WARNING, join(device->name, " cannot run ", what, ", so the CPU does."));
            }
            device = &cpu_device();
        }
        ggml_backend_sched_set_tensor_backend(scheduler_.get(), node.tensor,
                                              backends_[index_of(backends_, *device)].handle.get());
    }
}

void Scheduler::load(Builder& builder, bool profile) {
    assign(builder);
    if (!ggml_backend_sched_alloc_graph(scheduler_.get(), builder.graph())) {
        throw step_too_large(builder.batch());
    }
    builder_ = &builder;
    measured_.assign(builder.phases().size(), {});
    std::map<int, Tensor> last_nodes;
    std::set<ggml_backend_buffer_t> buffers;
    for (const Builder::Node& node : builder.nodes()) {
        if (node.kind == Builder::Kind::view) continue;
        ++measured_[node.phase].launches;
        last_nodes[node.phase] = node.tensor;
        if (!node.tensor->view_src) buffers.insert(node.tensor->buffer);
    }
    for (ggml_backend_buffer_t buffer : buffers) prefer_huge_pages(buffer);
    phase_ends_.clear();
    for (const auto& [phase, node] : last_nodes) phase_ends_[node] = phase;
    ggml_backend_sched_set_eval_callback(scheduler_.get(), profile ? on_node : nullptr, this);
}

// The scheduler asks where to pause, and calls again when the device has got there.
bool Scheduler::on_node(Tensor node, bool ask, void* user) {
    auto& self = *static_cast<Scheduler*>(user);
    const auto end = self.phase_ends_.find(node);
    if (ask) return end != self.phase_ends_.end();
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> elapsed = now - std::exchange(self.last_end_, now);
    self.measured_[end->second].seconds = elapsed.count();
    return true;
}

void Scheduler::run(const int32_t* positions) {
    for (const Builder::Input& input : builder_->inputs()) {
        if (input.device->is_cpu()) {
            input.fill(positions, input.tensor->data);
            continue;
        }
        const size_t size = ggml_nbytes(input.tensor);
        if (staging_.size() < size) staging_.resize(size);
        input.fill(positions, staging_.data());
        ggml_backend_tensor_set(input.tensor, staging_.data(), 0, size);
    }
    last_end_ = std::chrono::steady_clock::now();
    check_step(ggml_backend_sched_graph_compute(scheduler_.get(), builder_->graph()));
}

size_t Scheduler::bytes_on(const Device& device) const {
    const ggml_backend_t backend = backends_[index_of(backends_, device)].handle.get();
    return scheduler_ ? ggml_backend_sched_get_buffer_size(scheduler_.get(), backend) : 0;
}

}  // namespace qn
