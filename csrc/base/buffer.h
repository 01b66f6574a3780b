// Memory on a device, with errors that say what was needed.
#pragma once

#include <ggml-cpp.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "base/device.h"
#include "base/error.h"
#include "base/tensor.h"

namespace qn {

// ggml aborts when it cannot allocate its own bookkeeping, so ask for as much first.
void require_host_memory(size_t bytes, const std::string& purpose);

// Room for the descriptions of that many tensors, and of one graph of `graph_nodes`.
ggml_context_ptr make_context(size_t n_tensors, size_t graph_nodes = 0);

Error out_of_memory(const Device& device, const std::string& purpose, uint64_t needed_bytes);

// RAM that `device` copies from and to quickly: page-locked, if it has such a thing.
ggml_backend_buffer_type_t staging_type(const Device& device);

// Copies a float32 tensor from any device, closing the gaps between its rows. `count` must be its
// size.
void read_rows(const ggml_tensor* x, float* data, size_t count);

// Kernels stride through activations a page or more at a time, so small pages cost a TLB miss for
// each row. It does nothing to buffers that are not in RAM.
void prefer_huge_pages(ggml_backend_buffer_t buffer);

class Buffer {
public:
    Buffer() = default;
    Buffer(const Device& device, ggml_backend_buffer_type_t type, size_t bytes,
           const std::string& purpose);

    // On the CPU its pages take up no memory until they are written.
    static Buffer zeroed(const Device& device, size_t bytes, const std::string& purpose);

    // Keeps the buffer if it has `bytes`, and otherwise replaces it, freeing the old one first.
    void reserve(const Device& device, ggml_backend_buffer_type_t type, size_t bytes,
                 const std::string& purpose);

    // What a buffer needs to hold these tensors, one after the other.
    static size_t size_for(ggml_backend_buffer_type_t type, const std::vector<Tensor>& tensors);

    // Gives the tensors their addresses, from `offset` on.
    void place(const std::vector<Tensor>& tensors, size_t offset = 0) const;

    ggml_backend_buffer_t get() const { return buffer_.get(); }
    char* base() const { return static_cast<char*>(ggml_backend_buffer_get_base(get())); }
    size_t size() const { return buffer_ ? ggml_backend_buffer_get_size(get()) : 0; }

private:
    struct Free {
        void operator()(void* memory) const { std::free(memory); }
    };

    struct Release {
        bool remote;
        void operator()(ggml_backend_buffer_t buffer) const;
    };

    std::unique_ptr<void, Free> zero_pages_;
    std::unique_ptr<ggml_backend_buffer, Release> buffer_{nullptr, Release{false}};
};

}  // namespace qn
