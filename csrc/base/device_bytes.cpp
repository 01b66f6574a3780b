#include "base/device_bytes.h"

#include <cstring>

#include "base/parallel.h"

namespace qn {
namespace {

constexpr size_t kPieceBytes = 2 << 20, kBytesPerThread = 8 << 20;
constexpr int kMaxThreads = 8;

bool is_in_ram(const DeviceBytes& bytes) {
    return !bytes.buffer || ggml_backend_buffer_is_host(bytes.buffer);
}

// `staged` is page-locked memory to pass through, or null.
void copy_piece(const Copy& copy, char* staged) {
    const size_t size = copy.from.size;
    ggml_tensor from = as_tensor(copy.from), to = as_tensor(copy.to);
    if (is_in_ram(copy.from) && is_in_ram(copy.to)) {
        std::memcpy(to.data, from.data, size);
    } else if (is_in_ram(copy.to)) {
        ggml_backend_tensor_get(&from, staged ? staged : to.data, 0, size);
        if (staged) std::memcpy(to.data, staged, size);
    } else {
        if (staged) std::memcpy(staged, from.data, size);
        ggml_backend_tensor_set(&to, staged ? staged : from.data, 0, size);
    }
}

}  // namespace

ggml_tensor as_tensor(const DeviceBytes& bytes) {
    ggml_tensor tensor{};
    tensor.type = GGML_TYPE_I8;
    tensor.buffer = bytes.buffer;
    tensor.data = bytes.data;
    std::fill_n(tensor.ne, GGML_MAX_DIMS, 1);
    std::fill_n(tensor.nb, GGML_MAX_DIMS, bytes.size);
    tensor.ne[0] = int64_t(bytes.size);
    tensor.nb[0] = 1;
    return tensor;
}

Tensor tensor_at(ggml_context* ctx, const DeviceBytes& bytes, size_t offset, ggml_type type,
                 Shape shape) {
    Tensor tensor = ggml_new_tensor_4d(ctx, type, shape.n0, shape.n1, shape.n2, shape.n3);
    tensor->buffer = bytes.buffer;
    tensor->data = bytes.data + offset;
    return tensor;
}

void clear(const DeviceBytes& bytes) {
    ggml_tensor tensor = as_tensor(bytes);
    ggml_backend_tensor_memset(&tensor, 0, 0, bytes.size);
}

Copier::Copier(const std::vector<const Device*>& devices, int n_threads)
    : n_threads_(std::min(n_threads, kMaxThreads)) {
    for (const Device* device : devices) {
        if (!device->copies_in_parallel()) n_threads_ = 1;
        if (!device->is_cpu()) gpu_ = device;
    }
}

// One thread would spend longer on a state than a GPU does on a hundred tokens: fresh pages fault,
// and a GPU reaches only page-locked memory. So each thread has a little of that, as the driver
// would pass them all through a buffer of its own.
void Copier::run(const std::vector<Copy>& copies) {
    std::vector<Copy> pieces;
    size_t total = 0;
    for (const auto& [from, to] : copies) {
        if (from.size > 0 && !is_in_ram(from) && !is_in_ram(to)) {
            ggml_tensor source = as_tensor(from), target = as_tensor(to);
            ggml_backend_tensor_copy(&source, &target);
            continue;
        }
        for (size_t done = 0; done < from.size; done += kPieceBytes) {
            const size_t size = std::min(kPieceBytes, from.size - done);
            pieces.push_back({from.part(done, size), to.part(done, size)});
        }
        total += from.size;
    }
    const int n_threads = int(std::min<size_t>(n_threads_, total / kBytesPerThread));
    const bool is_staged = gpu_ && n_threads > 1;
    if (is_staged)
        staging_.reserve(cpu_device(), staging_type(*gpu_), n_threads * kPieceBytes, "a state");
    parallel_for(pieces.size(), n_threads, [&](size_t i, int thread) {
        copy_piece(pieces[i], is_staged ? staging_.base() + thread * kPieceBytes : nullptr);
    });
}

}  // namespace qn
