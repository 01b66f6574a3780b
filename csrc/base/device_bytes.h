// Bytes in any device's memory, and copies between them.
#pragma once

#include <vector>

#include "base/buffer.h"

namespace qn {

struct DeviceBytes {
    ggml_backend_buffer_t buffer = nullptr;
    char* data = nullptr;
    size_t size = 0;

    DeviceBytes part(size_t offset, size_t bytes) const { return {buffer, data + offset, bytes}; }
};

// The caller's own memory, which must outlive the result.
inline DeviceBytes in_ram(const void* data, size_t size) {
    return {nullptr, static_cast<char*>(const_cast<void*>(data)), size};
}

// A leaf that lies `offset` bytes into `bytes`.
Tensor tensor_at(ggml_context* ctx, const DeviceBytes& bytes, size_t offset, ggml_type type,
                 Shape shape);

// For ggml's calls, which copy nothing but tensors.
ggml_tensor as_tensor(const DeviceBytes& bytes);

void clear(const DeviceBytes& bytes);

struct Copy {
    DeviceBytes from, to;  // of one size
};

class Copier {
public:
    Copier(const std::vector<const Device*>& devices, int n_threads);

    void run(const std::vector<Copy>& copies);

private:
    int n_threads_;
    const Device* gpu_ = nullptr;
    Buffer staging_;  // a piece for each thread
};

}  // namespace qn
