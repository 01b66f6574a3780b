// The devices that ggml offers, under the names that users give them.
#pragma once

#include <ggml-backend.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace qn {

enum class DeviceKind { cpu, cuda, hip, metal, vulkan, rpc, other };

// ggml builds both from the same sources.
inline bool is_cuda_or_hip(DeviceKind kind) {
    return kind == DeviceKind::cuda || kind == DeviceKind::hip;
}

// "cuda", "hip", "metal", "vulkan" or "rpc"
std::optional<DeviceKind> kind_named(const std::string& name);

// ggml's scheduler takes 16 back ends, and one is the CPU.
inline constexpr size_t kMaxDevices = 15;

struct RpcConnection;

// A model tells its devices apart by their addresses, as it may name one GPU twice.
struct Device {
    ggml_backend_dev_t handle;
    DeviceKind kind;
    int index;         // among those of its kind; for CUDA, the runtime's ordinal
    std::string name;  // "cpu", "cuda:0"
    std::shared_ptr<const RpcConnection> connection{};

    bool is_cpu() const { return kind == DeviceKind::cpu; }
    ggml_backend_buffer_type_t buffer_type() const { return ggml_backend_dev_buffer_type(handle); }
    uint64_t free_bytes() const;

    // Whether several threads may copy to and from its buffers at once.
    bool copies_in_parallel() const { return is_cpu() || is_cuda_or_hip(kind); }

    // Vulkan writes mapped device memory on the calling thread, and otherwise takes a lock.
    bool writes_in_parallel() const { return copies_in_parallel() || kind == DeviceKind::vulkan; }
};

// This machine's devices, the CPU first.
const std::vector<Device>& local_devices();

inline const Device& cpu_device() { return local_devices().front(); }

// Resolves a list such as "auto" or "cuda:0,cuda:1". An error says how to get a missing device.
std::vector<Device> find_devices(const std::string& list);

Error missing_back_end(const char* name, const char* build_option);

}  // namespace qn
