// TCP over IPv4, as ggml's RPC uses it, where the caller decides how long to wait. Failures to
// connect are std::runtime_errors that name the cause.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

namespace qn {

using Deadline = std::chrono::steady_clock::time_point;
using Seconds = std::chrono::duration<double>;

// Is asked ten times a second whether to wait on, given how long nothing has moved. An empty one
// waits for ever.
using Patience = std::function<bool(Seconds silence)>;

Patience until(Deadline deadline);

struct Address {
    std::string ip;  // "192.0.2.1"
    uint16_t port;
};

inline constexpr const char* kLoopback = "127.0.0.1";

std::string resolve(const std::string& host, Deadline deadline);

class Socket {
public:
    Socket(const Address& address, Deadline deadline);
    Socket(Socket&& other) noexcept : handle_(std::exchange(other.handle_, -1)) {}
    ~Socket();

    // On a free port.
    static Socket listen_on_loopback();
    uint16_t port() const;
    std::optional<Socket> accept(const Patience& patience);

    // False if the peer hangs up, or patience runs out.
    bool send(const void* data, size_t size, const Patience& patience);
    bool receive(void* data, size_t size, const Patience& patience);

    // Says that nothing will be sent. False if the peer does not react.
    bool hang_up(const Patience& patience);

    // Makes the connection fail within a minute of the other machine's vanishing.
    void keep_alive();

private:
    explicit Socket(intptr_t handle);
    bool wait(bool for_writing, const Patience& patience) const;
    void set(int level, int option, int value);

    intptr_t handle_;
};

}  // namespace qn
