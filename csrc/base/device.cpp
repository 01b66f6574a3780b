#include "base/device.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/rpc.h"

namespace qn {
namespace {

struct Family {
    DeviceKind kind;
    const char* name;
    const char* registry;      // ggml's name for it, in lower case
    const char* build_option;  // what adds it to ggml
};

// In the order in which "auto" prefers them.
constexpr Family kFamilies[] = {
    {DeviceKind::cuda, "cuda", "cuda", "GGML_CUDA"},
    {DeviceKind::hip, "hip", "rocm", "GGML_HIP"},
    {DeviceKind::metal, "metal", "mtl", "GGML_METAL"},
    {DeviceKind::vulkan, "vulkan", "vulkan", "GGML_VULKAN"},
};

std::string lower(std::string text) {
    for (char& c : text) c = char(std::tolower(static_cast<unsigned char>(c)));
    return text;
}

bool is_type(const Device& device, enum ggml_backend_dev_type type) {
    return ggml_backend_dev_type(device.handle) == type;
}

std::vector<Device> discover() {
    capture_library_logs();
    std::vector<Device> devices{
        {ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), DeviceKind::cpu, 0, "cpu"}};
    std::map<std::string, int> counts;
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        Device device{ggml_backend_dev_get(i), DeviceKind::other, 0, ""};
        if (!is_type(device, GGML_BACKEND_DEVICE_TYPE_GPU) &&
            !is_type(device, GGML_BACKEND_DEVICE_TYPE_IGPU)) {
            continue;
        }
        std::string name =
            lower(ggml_backend_reg_name(ggml_backend_dev_backend_reg(device.handle)));
        if (name == "rpc") continue;
        for (const Family& family : kFamilies) {
            if (name != family.registry) continue;
            device.kind = family.kind;
            name = family.name;
        }
        device.index = counts[name]++;
        device.name = join(name, ':', device.index);
        devices.push_back(device);
    }
    return devices;
}

// Every GPU of the best family. An integrated one would only slow a discrete one down.
std::vector<Device> best_devices() {
    for (const auto type : {GGML_BACKEND_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_IGPU}) {
        for (const Family& family : kFamilies) {
            std::vector<Device> found;
            for (const Device& device : local_devices()) {
                if (device.kind == family.kind && is_type(device, type)) found.push_back(device);
            }
            if (!found.empty()) return found;
        }
    }
    return {cpu_device()};
}

bool is_built(const Family& family) {
    for (size_t i = 0; i < ggml_backend_reg_count(); ++i) {
        if (lower(ggml_backend_reg_name(ggml_backend_reg_get(i))) == family.registry) return true;
    }
    return false;
}

Device find_local(const std::string& spelling) {
    const std::string name = lower(spelling);
    std::string present;
    for (const Device& device : local_devices()) {
        if (name == device.name || name + ":0" == device.name ||
            name == lower(ggml_backend_dev_name(device.handle))) {
            return device;
        }
        present += (present.empty() ? "" : ", ") + device.name;
    }
    for (const Family& family : kFamilies) {
        if (name.substr(0, name.find(':')) != family.name) continue;
        if (!is_built(family)) throw missing_back_end(family.name, family.build_option);
        throw Error(QN_DEVICE_ERROR, "There is no device ", name, ": this machine has ", present,
                    ". Check the index and the GPU's driver.");
    }
    throw Error(QN_INVALID_ARGUMENT, "Unknown device '", spelling,
                "': use auto, cpu, cuda, hip, metal or vulkan, with :N for an index.");
}

}  // namespace

std::optional<DeviceKind> kind_named(const std::string& name) {
    for (const Family& family : kFamilies) {
        if (name == family.name) return family.kind;
    }
    return name == "rpc" ? std::optional(DeviceKind::rpc) : std::nullopt;
}

uint64_t Device::free_bytes() const {
    size_t free = 0, total = 0;
    ggml_backend_dev_memory(handle, &free, &total);
    return free;
}

const std::vector<Device>& local_devices() {
    static const std::vector<Device> devices = discover();
    return devices;
}

std::vector<Device> find_devices(const std::string& list) {
    std::vector<Device> devices;
    std::istringstream names(list);
    for (std::string name; std::getline(names, name, ',');) {
        const std::vector<Device> found = name == "auto" ? best_devices()
                                          : name.rfind("rpc:", 0) == 0
                                              ? connect_rpc(name.substr(4))
                                              : std::vector{find_local(name)};
        devices.insert(devices.end(), found.begin(), found.end());
    }
    require(!devices.empty(), "No device was named.");
    require(devices.size() <= kMaxDevices, "At most ", kMaxDevices, " devices can share a model.");
    return devices;
}

Error missing_back_end(const char* name, const char* build_option) {
    return Error(QN_DEVICE_ERROR, "This build has no ", name,
                 " back end. To add it, run this in the source folder:\n"
                 "  pip cache remove 'llama_cpp_python*'; CMAKE_ARGS=\"-D",
                 build_option, "=ON\" pip install --force-reinstall .");
}

}  // namespace qn
