// Runs graphs that hold our CUDA kernels. Plain C++: it can be included without CUDA's headers.
//
// ggml keeps its streams private and would run custom nodes on the CPU. So this runner launches the
// kernels on a stream of its own, and hands the runs of nodes between them, stock ones or the
// CPU's, to ggml, waiting for each in turn. A run of kernels that recurs becomes one CUDA graph:
// with everything tuned and on one GPU, that is the whole step.
#pragma once

#include <memory>

#include "runtime/graph_memory.h"

namespace qn::cuda {

bool has_kernels_for(int ordinal);

class Runner {
public:
    virtual ~Runner() = default;

    // `builder` has its leaves in `memory`. Both, and the runner, must outlive the plan. A graph
    // that `repeats` is captured on its second run.
    virtual std::unique_ptr<Plan> plan(GraphMemory& memory, Builder& builder, bool profile,
                                       bool repeats) = 0;
};

// All of the GPUs must be CUDA's.
std::unique_ptr<Runner> make_runner(const Backends& backends);

}  // namespace qn::cuda
