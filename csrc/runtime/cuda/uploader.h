// Streams weights from the mapped file to a GPU, beside the kernels that are running there.
#pragma once

#include <map>
#include <vector>

#include "base/buffer.h"
#include "runtime/cuda/handles.h"

namespace qn::cuda {

// The copy engine reads only page-locked memory, and locking a whole model would take RAM that the
// system cannot reclaim. So each thread passes pieces through two small locked slots of its own.
class Uploader {
public:
    Uploader(const Device& device, int n_threads);

    // What is on `stream` by now is the last use of the weights at `target`.
    void release(const char* target, cudaStream_t stream);

    // Copies `weights` to `target` once its last release has passed, and makes `stream` wait for
    // them. It returns when the last piece is on its way.
    void send(const ggml_tensor* weights, char* target, cudaStream_t stream);

private:
    struct Slot {
        char* memory;
        Event emptied;
    };

    int ordinal_, n_workers_;
    Buffer pinned_;
    std::vector<Slot> slots_;
    Stream copies_;
    Event arrived_;
    std::map<const char*, Event> released_;
};

}  // namespace qn::cuda
