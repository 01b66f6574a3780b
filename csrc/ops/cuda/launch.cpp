#include "ops/cuda/launch.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "base/error.h"

namespace qn::cuda {
namespace {

thread_local uint64_t n_launches = 0;

int current_ordinal() {
    int ordinal = 0;
    check(cudaGetDevice(&ordinal), "find the current GPU");
    return ordinal;
}

Gpu describe(int ordinal) {
    const auto read = [&](cudaDeviceAttr attribute) {
        int value = 0;
        check(cudaDeviceGetAttribute(&value, attribute, ordinal), "read the GPU's properties");
        return value;
    };
    Gpu gpu{read(cudaDevAttrMultiProcessorCount),
            10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor),
            size_t(read(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
            read(cudaDevAttrCooperativeLaunch) != 0};
    const char* baseline = std::getenv("QWEN3NEXT_CUDA_BASELINE");
    if (baseline && std::string_view(baseline) == "1") {
        gpu.capability = std::min(gpu.capability, 86);
        gpu.shared_bytes = std::min(gpu.shared_bytes, kPortableSharedBytes);
    }
    return gpu;
}

// Sets a kernel up on the current GPU, once. Returns whether it may start early.
bool set_up(const void* kernel) {
    static std::mutex mutex;
    static std::map<std::pair<int, const void*>, bool> known;
    const std::pair key(current_ordinal(), kernel);
    const std::lock_guard lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;

    const Gpu& gpu = current_gpu();
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               int(gpu.shared_bytes - attributes.sharedSizeBytes)),
          "grant a kernel its shared memory");
    // Kernels that divide a multiprocessor's cache differently cannot share it.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
          "grant a kernel its shared memory");
    // Code that was compiled for an older GPU has no wait in it, whichever GPU runs it.
    return known[key] = gpu.capability >= 90 && attributes.ptxVersion >= 90;
}

}  // namespace

void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or the next caller would take this error for its own
    throw Error(QN_DEVICE_ERROR, "CUDA could not ", action, ": ", cudaGetErrorString(status));
}

const Gpu& current_gpu() {
    static std::mutex mutex;
    static std::map<int, Gpu> known;
    const int ordinal = current_ordinal();
    const std::lock_guard lock(mutex);
    const auto found = known.find(ordinal);
    return found != known.end() ? found->second : known[ordinal] = describe(ordinal);
}

uint64_t launch_count() { return n_launches; }

cudaLaunchConfig_t prepare_launch(const void* kernel, const Grid& grid, void* stream,
                                  cudaLaunchAttribute (&attributes)[3]) {
    cudaLaunchConfig_t config{};
    config.gridDim = grid.blocks;
    config.blockDim = dim3(unsigned(grid.threads));
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    config.attrs = attributes;
    if (set_up(kernel)) {
        cudaLaunchAttribute& early = attributes[config.numAttrs++];
        early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        early.val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
        cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
        cluster.id = cudaLaunchAttributeClusterDimension;
        cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
    }
    if (grid.is_cooperative) {
        cudaLaunchAttribute& cooperative = attributes[config.numAttrs++];
        cooperative.id = cudaLaunchAttributeCooperative;
        cooperative.val.cooperative = 1;
    }
    ++n_launches;
    return config;
}

}  // namespace qn::cuda
