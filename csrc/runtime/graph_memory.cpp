#include "runtime/graph_memory.h"

#include <algorithm>

namespace qn {
namespace {

constexpr size_t kWorkspaceAlignment = 256, kMaxSlack = 32 << 20;

std::vector<Tensor> inputs_on(const Builder& builder, const Device& device) {
    std::vector<Tensor> tensors;
    for (const Builder::Input& input : builder.inputs()) {
        if (input.device == &device) tensors.push_back(input.tensor);
    }
    return tensors;
}

}  // namespace

void GraphMemory::place_leaves(Builder& builder) {
    const auto with_slack = [&](size_t bytes) {
        return bytes + (grows_ahead_ ? std::min(bytes, kMaxSlack) : 0);
    };
    std::map<const Device*, void*> workspaces;
    for (const Backend& backend : backends_) {
        const Device& device = *backend.device;
        const Builder::Needs needs = builder.needs(device);
        const std::vector<Tensor> inputs = inputs_on(builder, device);
        const ggml_backend_buffer_type_t type = device.buffer_type();
        const size_t unit = std::max(kWorkspaceAlignment, ggml_backend_buft_get_alignment(type));
        const size_t input_bytes = Buffer::size_for(type, inputs);
        const size_t first_input = round_up(needs.workspace_bytes, unit) + unit;
        const size_t bytes = first_input + input_bytes + Buffer::size_for(type, needs.scratch);

        Buffer& buffer = leaves_[&device];
        if (bytes > buffer.size()) {
            forget_graphs();
            buffer.reserve(device, type, with_slack(bytes),
                           join("a micro-batch of ", builder.step().n_rows, " tokens"));
        }
        ggml_backend_buffer_reset(buffer.get());
        buffer.place(inputs, first_input);
        buffer.place(needs.scratch, first_input + input_bytes);
        workspaces[&device] =
            reinterpret_cast<void*>(round_up(uintptr_t(buffer.base()), uintptr_t(unit)));
        Buffer& image = images_[&device];
        if (!device.is_cpu() && input_bytes > image.size()) {
            forget_graphs();
            image.reserve(cpu_device(), staging_type(device), with_slack(input_bytes),
                          "a step's inputs");
        }
    }
    for (Builder::Node& node : builder.nodes())
        node.workspace = workspaces[builder.phase_of(node).device];
}

void GraphMemory::place_results(Builder& builder, ggml_backend_buffer_type_t in_ram) {
    if (!allocator_) {
        std::vector<ggml_backend_buffer_type_t> types;
        for (const Backend& backend : backends_) types.push_back(backend.device->buffer_type());
        types.back() = in_ram;
        allocator_.reset(ggml_gallocr_new_n(types.data(), int(types.size())));
    }
    std::vector<int> buffers;
    for (const Builder::Node& node : builder.nodes())
        buffers.push_back(int(index_of(backends_, builder.device_of(node.tensor))));
    const auto total_bytes = [&] {
        size_t total = 0;
        for (const Backend& backend : backends_) total += result_bytes_on(*backend.device);
        return total;
    };
    const size_t before = total_bytes();
    take_library_errors();
    if (!ggml_gallocr_reserve_n(allocator_.get(), builder.graph(), buffers.data(), nullptr) ||
        !ggml_gallocr_alloc_graph(allocator_.get(), builder.graph())) {
        allocator_.reset();
        forget_graphs();
        throw step_too_large(builder.step());
    }
    if (total_bytes() == before) return;
    forget_graphs();
    for (const Builder::Node& node : builder.nodes()) {
        if (node.tensor->view_src || !builder.device_of(node.tensor).is_cpu()) continue;
        return prefer_huge_pages(node.tensor->buffer);
    }
}

void GraphMemory::write_inputs(const Builder& builder, const Send& send) {
    for (const Backend& backend : backends_) {
        const Device& device = *backend.device;
        char* const image = images_[&device].size() ? images_[&device].base() : nullptr;
        DeviceBytes all;
        for (const Builder::Input& input : builder.inputs()) {
            if (input.device != &device) continue;
            char* const data = row<char>(input.tensor);
            if (!all.buffer) all = {input.tensor->buffer, data};
            input.fill(image ? image + (data - all.data) : data);
            all.size = data - all.data + ggml_nbytes(input.tensor);
        }
        if (image && all.buffer) send(device, all, image);
    }
}

size_t GraphMemory::result_bytes_on(const Device& device) const {
    if (!allocator_) return 0;
    return ggml_gallocr_get_buffer_size(allocator_.get(), int(index_of(backends_, device)));
}

size_t GraphMemory::bytes_on(const Device& device) const {
    const auto leaves = leaves_.find(&device);
    return result_bytes_on(device) + (leaves == leaves_.end() ? 0 : leaves->second.size());
}

}  // namespace qn
