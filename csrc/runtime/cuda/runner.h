// Runs graphs that hold our CUDA kernels. Plain C++: it can be included without CUDA's headers.
//
// ggml keeps its streams private and would run custom nodes on the CPU. So this runner launches the
// kernels on a stream of its own, and hands the runs of nodes between them, stock ones or the
// CPU's, to ggml, waiting for each in turn. A run of kernels that recurs becomes one CUDA graph:
// with everything tuned and on one GPU, that is the whole step.
#pragma once

#include <memory>

#include "runtime/executor.h"

namespace qn::cuda {

bool has_kernels_for(int ordinal);

// All of the GPUs must be CUDA's.
std::unique_ptr<Executor> make_runner(const Backends& backends, int n_threads);

}  // namespace qn::cuda
