// The one way in which kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include "ops/cuda/gpu.h"

namespace qn::cuda {

// Throws an Error that names `action` ("launch a kernel") unless the call succeeded.
void check(cudaError_t status, const char* action);

struct Grid {
    dim3 blocks;
    int threads;
    size_t shared_bytes = 0;  // dynamic
    int cluster = 1;          // neighbouring blocks that run together; more than one needs Hopper
    bool is_cooperative = false;  // all blocks run together, and may wait for each other
};

// Grants the kernel its shared memory, and lets it start early where the GPU can. The result points
// into `attributes`.
cudaLaunchConfig_t prepare_launch(const void* kernel, const Grid& grid, void* stream,
                                  cudaLaunchAttribute (&attributes)[3]);

// The kernel must call wait_for_inputs().
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, void* stream,
            const Arguments&... arguments) {
    cudaLaunchAttribute attributes[3] = {};
    const auto config =
        prepare_launch(reinterpret_cast<const void*>(kernel), grid, stream, attributes);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace qn::cuda
