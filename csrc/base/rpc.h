// Devices on other machines, behind ggml's RPC server.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/device.h"

namespace qn {

// The devices of the server at "host:port", which stays connected while a copy of one lasts.
// A server that cannot serve us is an error within seconds.
std::vector<Device> connect_rpc(const std::string& endpoint);

// Throws if the device's server has been lost, since when all its results have been zeros.
void require_connected(const Device& device);

// A server keeps the graphs that it has run, so that a step need only name one. It forgets them all
// when any buffer is freed, but ggml's client does not notice, and aborts on naming one. So frees
// are counted, and kept apart from steps.

// `change` returns whether it freed a server's buffer.
void change_remote_memory(const std::function<bool()>& change);

// `step` gets the number of changes so far that freed one.
void use_remote_memory(const std::function<void(uint64_t n_frees)>& step);

}  // namespace qn
