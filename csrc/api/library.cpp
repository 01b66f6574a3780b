// Errors, logs and devices.

#include "api/handles.h"
#include "base/log.h"
#include "base/rpc.h"
#include "runtime/bandwidth.h"

using namespace qn;

namespace {

thread_local std::string last_error;

}  // namespace

qn_status qn::translate_exception() noexcept {
    try {
        throw;
    } catch (const Error& error) {
        last_error = error.what();
        return error.status;
    } catch (const std::bad_alloc&) {
        last_error = "Too little memory.";
        return QN_DEVICE_ERROR;
    } catch (const std::exception& error) {
        last_error = error.what();
    } catch (...) {
        last_error = "An unknown error.";
    }
    return QN_INTERNAL_ERROR;
}

const char* qn_last_error(void) { return last_error.c_str(); }

const char* qn_next_log(qn_log_level* level) {
    thread_local std::optional<LogMessage> message;
    message = next_log();
    if (!message) return nullptr;
    *level = message->level;
    return message->text.c_str();
}

int32_t qn_device_count(void) {
    size_t count = 0;
    guarded([&] { count = local_devices().size(); });
    return int32_t(count);
}

qn_status qn_device_describe(int32_t index, qn_device_info* info) {
    return guarded([&] {
        require(size_t(index) < local_devices().size(), "There is no device ", index, '.');
        const Device& device = local_devices()[index];
        size_t free = 0, total = 0;
        ggml_backend_dev_memory(device.handle, &free, &total);
        *info = {device.name.c_str(),
                 ggml_backend_dev_name(device.handle),
                 ggml_backend_dev_description(device.handle),
                 Engine::tuned_name(device),
                 free,
                 total};
    });
}

qn_status qn_device_bandwidth(const char* device, int32_t n_threads, double* bytes_per_second) {
    return guarded([&] {
        const Device found = find_devices(device).front();
        *bytes_per_second = measure_bandwidth(found, n_threads);
        require_connected(found);
    });
}
