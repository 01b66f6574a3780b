#include "base/buffer.h"

#include "base/rpc.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace qn {
namespace {

size_t padded_size(ggml_backend_buffer_type_t type, Tensor tensor) {
    return round_up(ggml_backend_buft_get_alloc_size(type, tensor),
                    ggml_backend_buft_get_alignment(type));
}

}  // namespace

void require_host_memory(size_t bytes, const std::string& purpose) {
    constexpr size_t kSmallAllocations = 1 << 20;
    void* volatile probe = std::malloc(bytes + kSmallAllocations);  // volatile: never elided
    if (!probe) throw out_of_memory(cpu_device(), purpose, bytes);
    std::free(probe);
}

ggml_context_ptr make_context(size_t n_tensors, size_t graph_nodes) {
    const size_t bytes =
        n_tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(graph_nodes + 1, false);
    require_host_memory(bytes, "a graph");
    return ggml_context_ptr(ggml_init({bytes, nullptr, /*no_alloc=*/true}));
}

Error out_of_memory(const Device& device, const std::string& purpose, uint64_t needed_bytes) {
    // ggml gives the CPU's total as free, which would only mislead.
    const std::string advice =
        device.is_cpu() ? ". Use"
                        : join(", ", human_bytes(device.free_bytes()),
                               " free. Keep experts in RAM with n_cpu_moe (-ncmoe), or use");
    return Error(device.is_cpu() ? QN_OUT_OF_RAM : QN_OUT_OF_MEMORY, device.name,
                 " has too little memory for ", purpose, ": ", human_bytes(needed_bytes), " needed",
                 advice, " a smaller context or micro-batch.");
}

ggml_backend_buffer_type_t staging_type(const Device& device) {
    const auto pinned = ggml_backend_dev_host_buffer_type(device.handle);
    return pinned ? pinned : ggml_backend_cpu_buffer_type();
}

void read_rows(const ggml_tensor* x, float* data, size_t count) {
    require(count == size_t(ggml_nelements(x)), "There are ", ggml_nelements(x),
            " values to read, not ", count, '.');
    if (ggml_is_contiguous(x)) return ggml_backend_tensor_get(x, data, 0, ggml_nbytes(x));
    const size_t row_bytes = x->ne[0] * sizeof(float);
    ggml_backend_tensor_get_2d(x, data, 0, row_bytes, x->ne[1], x->nb[1], row_bytes);
}

void prefer_huge_pages([[maybe_unused]] ggml_backend_buffer_t buffer) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kHugePage = 2 << 20;
    if (!ggml_backend_buffer_is_host(buffer)) return;
    const auto base = uintptr_t(ggml_backend_buffer_get_base(buffer));
    const uintptr_t first = round_up(base, kHugePage);
    const uintptr_t last = (base + ggml_backend_buffer_get_size(buffer)) / kHugePage * kHugePage;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

Buffer::Buffer(const Device& device, ggml_backend_buffer_type_t type, size_t bytes,
               const std::string& purpose)
    : buffer_(ggml_backend_buft_alloc_buffer(type, bytes), {device.kind == DeviceKind::rpc}) {
    if (!buffer_) throw out_of_memory(device, purpose, bytes);
    prefer_huge_pages(get());
}

void Buffer::Release::operator()(ggml_backend_buffer_t buffer) const {
    if (!remote) return ggml_backend_buffer_free(buffer);
    change_remote_memory([buffer] {
        ggml_backend_buffer_free(buffer);
        return true;
    });
}

Buffer Buffer::zeroed(const Device& device, size_t bytes, const std::string& purpose) {
    if (!device.is_cpu()) {
        Buffer buffer(device, device.buffer_type(), bytes, purpose);
        ggml_backend_buffer_clear(buffer.get(), 0);
        return buffer;
    }
    constexpr size_t kCacheLine = 64;
    Buffer buffer;
    size_t space = bytes + kCacheLine;
    void* memory = std::calloc(space, 1);
    if (!memory) throw out_of_memory(device, purpose, bytes);
    buffer.zero_pages_.reset(memory);
    std::align(kCacheLine, bytes, memory, space);
    buffer.buffer_.reset(ggml_backend_cpu_buffer_from_ptr(memory, bytes));
    prefer_huge_pages(buffer.get());
    return buffer;
}

void Buffer::reserve(const Device& device, ggml_backend_buffer_type_t type, size_t bytes,
                     const std::string& purpose) {
    if (size() >= bytes) return;
    *this = {};
    *this = Buffer(device, type, bytes, purpose);
}

size_t Buffer::size_for(ggml_backend_buffer_type_t type, const std::vector<Tensor>& tensors) {
    size_t bytes = 0;
    for (Tensor tensor : tensors) bytes += padded_size(type, tensor);
    return bytes;
}

void Buffer::place(const std::vector<Tensor>& tensors, size_t offset) const {
    for (Tensor tensor : tensors) {
        if (ggml_backend_tensor_alloc(get(), tensor, base() + offset) != GGML_STATUS_SUCCESS) {
            throw Error(QN_DEVICE_ERROR, ggml_backend_buffer_name(get()), " refused a tensor.");
        }
        offset += padded_size(ggml_backend_buffer_get_type(get()), tensor);
    }
}

}  // namespace qn
