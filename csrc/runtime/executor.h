// Allocates a graph's results and runs it. It holds one graph at a time, and keeps its buffers.
#pragma once

#include <ggml-cpp.h>

#include <vector>

#include "base/log.h"
#include "ops/builder.h"

namespace qn {

struct Backend {
    const Device* device;
    ggml_backend_ptr handle;
};

// The GPUs in order, and last the CPU.
using Backends = std::vector<Backend>;

inline size_t index_of(const Backends& backends, const Device& device) {
    size_t index = 0;
    while (backends[index].device != &device) ++index;
    return index;
}

inline Error step_too_large(const Batch& batch) {
    return Error(QN_DEVICE_ERROR, "There is too little memory for a micro-batch of ", batch.size(),
                 " tokens (", take_library_errors(),
                 "). Use a smaller n_ubatch, or on a GPU a larger n_cpu_moe.");
}

inline void check_step(ggml_status status) {
    if (status == GGML_STATUS_SUCCESS) return;
    throw Error(QN_DEVICE_ERROR, "A step failed on the device: ", take_library_errors());
}

// What each of a graph's phases took in the last run.
struct Measured {
    int launches = 0;
    double seconds = 0;  // only when profiling
};

class Executor {
public:
    virtual ~Executor() = default;

    // `builder` must last until the next load, with its leaves allocated.
    virtual void load(Builder& builder, bool profile) = 0;

    // Fills the inputs, runs the graph and waits for it.
    virtual void run(const int32_t* positions) = 0;

    virtual size_t bytes_on(const Device& device) const = 0;

    const std::vector<Measured>& measured() const { return measured_; }

protected:
    std::vector<Measured> measured_;
};

}  // namespace qn
