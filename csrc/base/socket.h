// TCP over IPv4, as ggml's RPC uses it, with a limit on every wait. Failures are
// std::runtime_errors that name the cause.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

namespace qn {

using Deadline = std::chrono::steady_clock::time_point;

struct Address {
    std::string ip;  // "192.0.2.1"
    uint16_t port;
};

std::string resolve(const std::string& host, Deadline deadline);

class Socket {
public:
    Socket(const Address& address, Deadline deadline);
    ~Socket();
    Socket(const Socket&) = delete;
    Socket& operator=(const Socket&) = delete;

    // False if the peer hangs up, or the deadline passes.
    bool send(const void* data, size_t size);
    bool receive(void* data, size_t size);

    // Says that nothing will be sent. False if the peer has not reacted by the deadline.
    bool hang_up();

private:
    explicit Socket(Deadline deadline);
    bool wait(bool for_writing) const;

    Deadline deadline_;
    intptr_t handle_;
};

// Makes this process's connections to `address` fail within a minute of that machine's vanishing,
// where they would wait for ever. Not on Windows, which has no list of a process's sockets.
void keep_alive(const Address& address);

}  // namespace qn
