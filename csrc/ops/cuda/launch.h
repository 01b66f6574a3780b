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
};

// Grants the kernel its shared memory, and lets it start early where the GPU can.
cudaLaunchConfig_t prepare_launch(const void* kernel, const Grid& grid, void* stream);

// The kernel must call wait_for_inputs().
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, void* stream,
            const Arguments&... arguments) {
    const auto config = prepare_launch(reinterpret_cast<const void*>(kernel), grid, stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace qn::cuda
