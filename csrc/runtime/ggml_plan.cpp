#include "runtime/ggml_plan.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/rpc.h"
#include "base/support.h"

namespace qn {
namespace {

// A scheduler counts leaves too, of which the smallest graphs have more than they have nodes.
constexpr int kFewestNodes = 256;

// Vulkan runs neighbouring nodes together, and fuses them, only if their memory is apart, and
// ggml's allocator hands a result the memory that its neighbour has just read. A few tokens' time
// goes to those waits, and their results are small.
bool wants_own_memory(const Builder& builder, const Device& device, Tensor result) {
    constexpr size_t kSmall = 128 << 10;
    return lowering_kind(device) == DeviceKind::vulkan && builder.step().n_rows <= kShortSpan &&
           !result->view_src && ggml_nbytes(result) <= kSmall;
}

}  // namespace

GgmlPlan::~GgmlPlan() {
    reallocate([&] { scheduler_.reset(); });
}

bool GgmlPlan::has_servers() const {
    return std::any_of(backends_.begin(), backends_.end(), [](const Backend& backend) {
        return backend.device->kind == DeviceKind::rpc;
    });
}

// ggml frees a buffer to get a larger one, or when its scheduler is replaced.
void GgmlPlan::reallocate(const std::function<void()>& change) {
    if (!has_servers()) return change();
    const auto sizes = [&] {
        std::vector<size_t> result{size_t(capacity_)};
        for (const Backend& backend : backends_) result.push_back(bytes_on(*backend.device));
        return result;
    };
    change_remote_memory([&] {
        const std::vector<size_t> before = sizes();
        change();
        return sizes() != before;
    });
}

void GgmlPlan::plan(Builder& twin) {
    builder_ = nullptr;
    reallocate([&] { reserve(twin); });
}

void GgmlPlan::reserve(Builder& twin) {
    if (const int size = ggml_graph_n_nodes(twin.graph()) * 3 / 2 + kFewestNodes;
        size > capacity_) {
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
        throw step_too_large(twin.step());
    }
}

void GgmlPlan::assign(const Builder& builder) {
    ggml_backend_sched_reset(scheduler_.get());
    std::map<const Device*, std::vector<Tensor>> apart;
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
        if (wants_own_memory(builder, *device, node.tensor)) apart[device].push_back(node.tensor);
    }
    for (const auto& [device, results] : apart) place_apart(*device, results);
}

void GgmlPlan::place_apart(const Device& device, const std::vector<Tensor>& results) {
    const size_t bytes = Buffer::size_for(device.buffer_type(), results);
    Buffer& buffer = apart_[&device];
    buffer.reserve(device, device.buffer_type(), bytes, "a token's results");
    buffer.place(results);
}

void GgmlPlan::load(Builder& builder, bool profile) {
    assign(builder);
    reallocate([&] {
        if (!ggml_backend_sched_alloc_graph(scheduler_.get(), builder.graph())) {
            throw step_too_large(builder.step());
        }
    });
    builder_ = &builder;
    has_run_ = false;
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
    if (profile) {
        for (const auto& [phase, node] : last_nodes) phase_ends_[node] = phase;
    }
    ggml_backend_sched_set_eval_callback(scheduler_.get(), profile ? on_node : nullptr, this);
}

// The scheduler asks where to pause, and calls again when the device has got there.
bool GgmlPlan::on_node(Tensor node, bool ask, void* user) {
    auto& self = *static_cast<GgmlPlan*>(user);
    const auto end = self.phase_ends_.find(node);
    if (ask) return end != self.phase_ends_.end();
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> elapsed = now - std::exchange(self.last_end_, now);
    self.measured_[end->second].seconds = elapsed.count();
    return true;
}

void GgmlPlan::run() {
    memory_.write_inputs(
        *builder_, [&](const Device& device, const DeviceBytes& target, const char* image) {
            ggml_tensor inputs = as_tensor(target);
            // Only CUDA's stream is sure to order a queued copy before the graph.
            if (!is_cuda_or_hip(device.kind))
                return ggml_backend_tensor_set(&inputs, image, 0, target.size);
            const Backend& backend = backends_[index_of(backends_, device)];
            ggml_backend_tensor_set_async(backend.handle.get(), &inputs, image, 0, target.size);
        });
    const auto compute = [&](uint64_t n_frees) {
        if (!has_run_) n_frees_when_sent_ = n_frees;
        has_run_ = true;
        // With a callback ggml sends the graph whole, which a server that has forgotten it needs.
        if (n_frees != n_frees_when_sent_) {
            ggml_backend_sched_set_eval_callback(scheduler_.get(), on_node, this);
        }
        last_end_ = std::chrono::steady_clock::now();
        check_step(ggml_backend_sched_graph_compute(scheduler_.get(), builder_->graph()));
    };
    has_servers() ? use_remote_memory(compute) : compute(0);
}

size_t GgmlPlan::bytes_on(const Device& device) const {
    const ggml_backend_t backend = backends_[index_of(backends_, device)].handle.get();
    const auto apart = apart_.find(&device);
    return (scheduler_ ? ggml_backend_sched_get_buffer_size(scheduler_.get(), backend) : 0) +
           (apart == apart_.end() ? 0 : apart->second.size());
}

size_t GgmlPlan::own_bytes() const {
    size_t bytes = 0;
    for (const Backend& backend : backends_) bytes += bytes_on(*backend.device);
    return bytes;
}

}  // namespace qn
