// Devices on other machines, behind ggml's RPC server.
#pragma once

#include <string>
#include <vector>

#include "base/device.h"

namespace qn {

// The devices of the server at "host:port". ggml waits for ever on a silent server and aborts on a
// foreign one, so the caller must have probed it.
std::vector<Device> connect_rpc(const std::string& endpoint);

}  // namespace qn
