#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

__global__ void probe() {}

}  // namespace

int compiled_architecture() {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
        cudaGetLastError();  // clears it
        return 0;
    }
    check(status, "load a kernel");
    return attributes.ptxVersion;
}

}  // namespace qn::cuda
