#include "runtime/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/rpc.h"
#include "base/support.h"

namespace qn {
namespace {

size_t staged_size(const Builder::Input& input) {
    constexpr size_t kCacheLine = 64;
    return input.device->is_cpu() ? 0 : round_up(ggml_nbytes(input.tensor), kCacheLine);
}

// Vulkan runs neighbouring nodes together, and fuses them, only if their memory is apart, and
// ggml's allocator hands a result the memory that its neighbour has just read. A lone token's time
// goes to those waits, and its results are small.
bool wants_own_memory(const Builder& builder, const Device& device, Tensor result) {
    constexpr size_t kSmall = 128 << 10;
    return lowering_kind(device) == DeviceKind::vulkan && builder.batch().size() == 1 &&
           !result->view_src && ggml_nbytes(result) <= kSmall;
}

}  // namespace

Scheduler::~Scheduler() {
    reallocate([&] { scheduler_.reset(); });
}

bool Scheduler::has_servers() const {
    return std::any_of(backends_.begin(), backends_.end(), [](const Backend& backend) {
        return backend.device->kind == DeviceKind::rpc;
    });
}

// ggml frees a buffer to get a larger one, or when its scheduler is replaced.
void Scheduler::reallocate(const std::function<void()>& change) {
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

void Scheduler::plan(Builder& twin) {
    builder_ = nullptr;
    reallocate([&] { reserve(twin); });
}

void Scheduler::reserve(Builder& twin) {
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

void Scheduler::place_apart(const Device& device, const std::vector<Tensor>& results) {
    const size_t bytes = Buffer::size_for(device.buffer_type(), results);
    Buffer& buffer = apart_[&device];
    buffer.reserve(device, device.buffer_type(), bytes, "a token's results");
    buffer.place(results);
}

void Scheduler::load(Builder& builder, bool profile) {
    assign(builder);
    reallocate([&] {
        if (!ggml_backend_sched_alloc_graph(scheduler_.get(), builder.graph())) {
            throw step_too_large(builder.batch());
        }
    });
    size_t staged_bytes = 0;
    for (const Builder::Input& input : builder.inputs()) staged_bytes += staged_size(input);
    staging_.reserve(cpu_device(), staging_type(*backends_.front().device), staged_bytes,
                     "a step's inputs");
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
bool Scheduler::on_node(Tensor node, bool ask, void* user) {
    auto& self = *static_cast<Scheduler*>(user);
    const auto end = self.phase_ends_.find(node);
    if (ask) return end != self.phase_ends_.end();
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> elapsed = now - std::exchange(self.last_end_, now);
    self.measured_[end->second].seconds = elapsed.count();
    return true;
}

void Scheduler::write_inputs(const int32_t* positions) {
    std::vector<Tensor> waiting;
    std::vector<size_t> sizes, places;
    size_t offset = 0;
    for (const Builder::Input& input : builder_->inputs()) {
        if (input.is_constant && has_run_) continue;
        if (input.device->is_cpu()) {
            input.fill(positions, input.tensor->data);
            continue;
        }
        char* staged = staging_.base() + offset;
        offset += staged_size(input);
        input.fill(positions, staged);
        const size_t size = ggml_nbytes(input.tensor);
        // Only CUDA's stream is sure to order a queued copy before the graph.
        if (is_cuda_or_hip(input.device->kind)) {
            const Backend& backend = backends_[index_of(backends_, *input.device)];
            ggml_backend_tensor_set_async(backend.handle.get(), input.tensor, staged, 0, size);
        } else {
            waiting.push_back(input.tensor);
            sizes.push_back(size);
            places.push_back(staged - staging_.base());
        }
    }
    if (waiting.empty()) return;
    // Where the host cannot write a device's memory, each call waits for a transfer of its own.
    const std::vector<size_t> starts(waiting.size(), 0);
    ggml_backend_tensor_set_n(waiting.data(), staging_.base(), starts.data(), sizes.data(),
                              places.data(), waiting.size());
}

void Scheduler::run(const int32_t* positions) {
    write_inputs(positions);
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

size_t Scheduler::bytes_on(const Device& device) const {
    const ggml_backend_t backend = backends_[index_of(backends_, device)].handle.get();
    const auto apart = apart_.find(&device);
    return (scheduler_ ? ggml_backend_sched_get_buffer_size(scheduler_.get(), backend) : 0) +
           (apart == apart_.end() ? 0 : apart->second.size());
}

}  // namespace qn
