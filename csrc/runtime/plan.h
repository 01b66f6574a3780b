// A graph that has its memory and is ready to run.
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

inline Error step_too_large(const Step& step) {
    return Error(QN_OUT_OF_MEMORY, "There is too little memory for a micro-batch of ", step.n_rows,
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

class Plan {
public:
    virtual ~Plan() = default;

    // Fills the inputs, runs the graph and waits for it.
    virtual void run() = 0;

    // What it shares with no other plan, on one device and on all.
    virtual size_t bytes_on(const Device&) const { return 0; }
    virtual size_t own_bytes() const { return 0; }

    const std::vector<Measured>& measured() const { return measured_; }

protected:
    std::vector<Measured> measured_;
};

}  // namespace qn
