// Stands between ggml's RPC client and a server, on a thread and a loopback port of its own.
//
// The client waits for ever on a frozen server. On a dead one it aborts, from a thread of its own
// that no caller can unwind. So once the server is lost the relay plays its part: it swallows every
// request, and answers with zeros. Work under way then runs to its end, its memory is freed as
// usual, and whoever started it asks loss() before believing the result.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/rpc_protocol.h"
#include "base/socket.h"

namespace qn::rpc {

class Relay {
public:
    enum class Loss { none, hung_up, timed_out, interrupted };

    // `server` has been greeted, and answered with `hello`.
    Relay(Socket server, const HelloReply& hello, Seconds timeout);

    static void start(const std::shared_ptr<Relay>& relay);
    uint16_t port() const { return port_; }

    // Takes no further client. When the present one leaves, the relay hangs up on the server.
    void seal() { sealed_ = true; }

    // It is set before any made-up byte is sent.
    Loss loss() const { return loss_; }

private:
    void run();
    bool pass_request(Socket& client);
    bool pass_reply(Socket& client, Command command, const char* request_end);
    void to_server(const char* data, size_t size);
    bool from_server(void* data, size_t size);
    bool may_wait(Seconds silence);
    void lose(Loss loss);

    std::optional<Socket> server_, listener_;
    const uint16_t port_;
    HelloReply hello_;
    const Seconds timeout_;
    const Patience patience_;
    std::vector<char> piece_;
    std::atomic<bool> sealed_{false};
    std::atomic<Loss> loss_{Loss::none};

    // What the server has been given since its last reply.
    bool is_computing_ = false;
    uint64_t input_bytes_ = 0;
    bool has_computed_ = false;
    uint32_t interrupts_before_ = 0;
};

}  // namespace qn::rpc
