// The part of CUDA's runtime that the kernels and their tests use, on the emulator.
#pragma once

#include <cstdlib>
#include <cstring>

#include "builtins.h"
#include "ops/cuda/gpu.h"

#define CUDART_VERSION 13000

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaFuncAttribute {
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaLaunchAttributeID {
    cudaLaunchAttributeProgrammaticStreamSerialization,
    cudaLaunchAttributeClusterDimension,
    cudaLaunchAttributeCooperative
};
enum cudaDeviceAttr {
    cudaDevAttrMultiProcessorCount,
    cudaDevAttrL2CacheSize,
    cudaDevAttrComputeCapabilityMajor,
    cudaDevAttrComputeCapabilityMinor,
    cudaDevAttrMaxSharedMemoryPerBlockOptin,
    cudaDevAttrCooperativeLaunch,
    cudaDevAttrMaxSharedMemoryPerMultiprocessor,
    cudaDevAttrMemoryClockRate,
    cudaDevAttrGlobalMemoryBusWidth,
};

using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
    size_t sharedSizeBytes;
};

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed, cooperative;
        dim3 clusterDim;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute* attrs;
    unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(void*) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// A Hopper.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    const int values[] = {emulator::n_sms(), 24 << 20, 9,   0, 227 * 1024, 1,
                          228 * 1024,        2619000,  5120};
    return *value = values[attribute], cudaSuccess;
}

inline cudaError_t cudaMalloc(void** buffer, size_t bytes) {
    return *buffer = emulator::allocate(bytes), cudaSuccess;
}

inline cudaError_t cudaFree(void* buffer) { return emulator::release(buffer), cudaSuccess; }

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
    return std::memcpy(to, from, bytes), cudaSuccess;
}

inline cudaError_t cudaMemset(void* to, int value, size_t bytes) {
    return std::memset(to, value, bytes), cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
    if (config->dynamicSmemBytes > qn::cuda::current_gpu().shared_bytes)
        return cudaErrorInvalidValue;
    int cluster = 1;
    for (unsigned i = 0; i < config->numAttrs; ++i) {
        const cudaLaunchAttribute& attribute = config->attrs[i];
        if (attribute.id == cudaLaunchAttributeClusterDimension)
            cluster = int(attribute.val.clusterDim.x);
        if (attribute.id == cudaLaunchAttributeCooperative) cluster = int(config->gridDim.x);
    }
    emulator::run_grid(config->gridDim, config->blockDim, cluster, config->dynamicSmemBytes,
                       [&] { kernel(arguments...); });
    return cudaSuccess;
}
