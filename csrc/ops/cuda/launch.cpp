#include "ops/cuda/launch.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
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
    const int capability =
        10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor);
    const bool is_recent = compiled_architecture() >= 90, is_hopper = is_recent && capability == 90;
    Gpu gpu{};
    gpu.n_sms = read(cudaDevAttrMultiProcessorCount);
    gpu.l2_bytes = read(cudaDevAttrL2CacheSize);
    gpu.bandwidth =
        2e3 * read(cudaDevAttrMemoryClockRate) * read(cudaDevAttrGlobalMemoryBusWidth) / 8;
    gpu.shared_bytes = size_t(read(cudaDevAttrMaxSharedMemoryPerBlockOptin));
    gpu.sm_shared_bytes = size_t(read(cudaDevAttrMaxSharedMemoryPerMultiprocessor));
    gpu.has_cooperative_launch = read(cudaDevAttrCooperativeLaunch);
    gpu.has_early_launch = is_recent;
    // Older toolkits have only the form of the copy that later GPUs emulate: see copy_bytes().
    gpu.has_bulk_copy = is_hopper || (is_recent && CUDART_VERSION >= 12080);
    gpu.has_wgmma = is_hopper;

    const char* const setting = std::getenv("QWEN3NEXT_CUDA_BASELINE");
    const std::string_view baseline = setting ? setting : "";
    if (baseline == "1") gpu.has_early_launch = gpu.has_bulk_copy = false;
    if (baseline == "1" || baseline == "rtx50") {
        gpu.has_wgmma = false;
        gpu.shared_bytes = std::min(gpu.shared_bytes, kPortableSharedBytes);
    }
    return gpu;
}

// Sets a kernel up on the current GPU, once.
void set_up(const void* kernel) {
    static std::mutex mutex;
    static std::set<std::pair<int, const void*>> known;
    const std::pair key(current_ordinal(), kernel);
    const std::lock_guard lock(mutex);
    if (known.count(key)) return;

    const Gpu& gpu = current_gpu();
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               int(gpu.shared_bytes - attributes.sharedSizeBytes)),
          "grant a kernel its shared memory");
    // Kernels that divide a multiprocessor's cache differently cannot share it.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
          "grant a kernel its shared memory");
    known.insert(key);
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
    set_up(kernel);
    if (current_gpu().has_early_launch) {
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
