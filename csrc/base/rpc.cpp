#include "base/rpc.h"

#include "base/log.h"

namespace qn {

std::vector<Device> connect_rpc(const std::string& endpoint) {
    const ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    if (!rpc) throw missing_back_end("RPC", "GGML_RPC");
    const auto add_server = reinterpret_cast<ggml_backend_reg_t (*)(const char*)>(
        ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
    const ggml_backend_reg_t server = add_server(endpoint.c_str());
    if (!server) {
        throw Error(QN_DEVICE_ERROR, "The RPC server ", endpoint, " offers no device. ",
                    take_library_errors());
    }
    std::vector<Device> devices;
    for (size_t i = 0; i < ggml_backend_reg_dev_count(server); ++i) {
        const std::string name = i == 0 ? "rpc:" + endpoint : join("rpc:", endpoint, '/', i);
        devices.push_back({ggml_backend_reg_dev_get(server, i), DeviceKind::rpc, int(i), name});
    }
    return devices;
}

}  // namespace qn
