#include "base/rpc.h"

#include <ggml-cpp.h>
#include <ggml-rpc.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "base/log.h"
#include "base/rpc_relay.h"

namespace qn {

struct RpcConnection {
    std::shared_ptr<rpc::Relay> relay;
    ggml_backend_reg_t server;
    ggml_backend_ptr holder;  // ggml hangs up when no back end or buffer is left
};

namespace {

constexpr std::chrono::seconds kPatience{4};

// How long a server may be silent when it has no long work to do.
Seconds timeout() {
    const char* text = std::getenv("QWEN3NEXT_RPC_TIMEOUT");
    if (!text || !*text) return Seconds(30);
    char* end;
    const double seconds = std::strtod(text, &end);
    require(!*end && seconds > 0, "QWEN3NEXT_RPC_TIMEOUT must be a number of seconds, not '", text,
            "'.");
    return Seconds(seconds);
}

std::shared_mutex remote_memory;
uint64_t n_remote_frees = 0;

bool is_host_character(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '-' || c == '_';
}

std::pair<std::string, uint16_t> parse(const std::string& endpoint) {
    const size_t colon = std::min(endpoint.find(':'), endpoint.size());
    const std::string host = endpoint.substr(0, colon);
    const std::string digits = endpoint.substr(std::min(colon + 1, endpoint.size()));
    const bool is_number = !digits.empty() && digits.size() <= 5 &&
                           digits.find_first_not_of("0123456789") == std::string::npos;
    const int port = is_number ? std::stoi(digits) : 0;
    require(!host.empty() && std::all_of(host.begin(), host.end(), is_host_character) &&
                port >= 1 && port <= 65535,
            "An RPC server is HOST:PORT, with a name or an IPv4 address and a port from 1 to "
            "65535, not '",
            endpoint, "'.");
    return {host, uint16_t(port)};
}

// False if the reply is not one of ggml's.
bool ask(Socket& socket, const Patience& patience, rpc::Command command, uint64_t n_zeros,
         void* reply, uint64_t reply_bytes) {
    std::vector<uint8_t> request(1 + sizeof n_zeros + n_zeros);
    request[0] = command;
    std::memcpy(&request[1], &n_zeros, sizeof n_zeros);
    uint64_t size = 0;
    return socket.send(request.data(), request.size(), patience) &&
           socket.receive(&size, sizeof size, patience) && size == reply_bytes &&
           socket.receive(reply, reply_bytes, patience);
}

// Makes sure that it is a free server of our version.
std::shared_ptr<rpc::Relay> greet(const Address& address, Deadline deadline, Seconds timeout) {
    const Patience patience = until(deadline);
    const auto no_reply = [&] {
        return std::runtime_error(
            std::chrono::steady_clock::now() >= deadline
                ? "it does not answer. A server takes one client at a time, and may have another"
                : "it does not speak ggml's protocol. Check the port, and the server's version");
    };
    // A busy server would answer a greeting after we have left, and die of SIGPIPE. An empty call
    // needs no answer, and shows whether it is free.
    if (!Socket(address, deadline).hang_up(patience)) throw no_reply();
    Socket socket(address, deadline);
    rpc::HelloReply hello{};
    if (!ask(socket, patience, rpc::kHello, rpc::kOfferBytes, hello.data(), hello.size())) {
        throw no_reply();
    }

    // Even the last number matters: it changes with the numbering of the ops.
    const std::string theirs = join(+hello[0], '.', +hello[1], '.', +hello[2]);
    const std::string ours =
        join(RPC_PROTO_MAJOR_VERSION, '.', RPC_PROTO_MINOR_VERSION, '.', RPC_PROTO_PATCH_VERSION);
    if (theirs != ours) {
        throw std::runtime_error(join("its protocol has version ", theirs, " and ours ", ours,
                                      ". Build it from the same version of llama-cpp-python"));
    }
    uint32_t n_devices = 0;
    if (!ask(socket, patience, rpc::kCountDevices, 0, &n_devices, sizeof n_devices)) {
        throw no_reply();
    }
    if (n_devices == 0) throw std::runtime_error("it offers no device");
    return std::make_shared<rpc::Relay>(std::move(socket), hello, timeout);
}

std::shared_ptr<const RpcConnection> connect(ggml_backend_reg_t rpc, const Address& address,
                                             Deadline deadline, Seconds timeout) {
    // A server would not answer a greeting while it serves us. Its address identifies it, whatever
    // it is called.
    static std::mutex mutex;
    static std::map<std::string, std::weak_ptr<const RpcConnection>> connections;
    static uint64_t n_relays = 0;
    const std::string endpoint = join(address.ip, ':', address.port);
    const auto started = std::chrono::steady_clock::now();
    const std::lock_guard lock(mutex);
    if (const auto connection = connections[endpoint].lock()) {
        // The server may have been restarted since we last spoke to it, which asking shows.
        size_t free, total;
        ggml_backend_dev_memory(ggml_backend_reg_dev_get(connection->server, 0), &free, &total);
        if (connection->relay->loss() == rpc::Relay::Loss::none) return connection;
    }

    const auto relay =
        greet(address, deadline + (std::chrono::steady_clock::now() - started), timeout);
    rpc::Relay::start(relay);
    // ggml keeps for ever what it learns of an endpoint, and ignores what follows the port.
    const std::string name = join(kLoopback, ':', relay->port(), " #", ++n_relays);
    const auto add_server = reinterpret_cast<decltype(&ggml_backend_rpc_add_server)>(
        ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
    take_library_errors();
    const ggml_backend_reg_t server = add_server(name.c_str());
    ggml_backend_ptr holder(
        server ? ggml_backend_dev_init(ggml_backend_reg_dev_get(server, 0), nullptr) : nullptr);
    relay->seal();
    if (!holder) throw std::runtime_error(join("it stopped answering. ", take_library_errors()));

    auto connection =
        std::make_shared<const RpcConnection>(RpcConnection{relay, server, std::move(holder)});
    connections[endpoint] = connection;
    return connection;
}

}  // namespace

std::vector<Device> connect_rpc(const std::string& endpoint) {
    const auto [host, port] = parse(endpoint);
    const ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    if (!rpc) throw missing_back_end("RPC", "GGML_RPC");

    const Seconds limit = timeout();
    std::shared_ptr<const RpcConnection> connection;
    try {
        const Deadline deadline = std::chrono::steady_clock::now() + kPatience;
        connection = connect(rpc, {resolve(host, deadline), port}, deadline, limit);
    } catch (const std::runtime_error& error) {
        throw Error(QN_DEVICE_ERROR, "Cannot use the RPC server ", endpoint, ": ", error.what(),
                    '.');
    }
    std::vector<Device> devices;
    for (size_t i = 0; i < ggml_backend_reg_dev_count(connection->server); ++i) {
        const std::string name = i == 0 ? "rpc:" + endpoint : join("rpc:", endpoint, '/', i);
        devices.push_back({ggml_backend_reg_dev_get(connection->server, i), DeviceKind::rpc, int(i),
                           name, connection});
    }
    return devices;
}

void require_connected(const Device& device) {
    using Loss = rpc::Relay::Loss;
    const Loss loss = device.connection ? device.connection->relay->loss() : Loss::none;
    if (loss == Loss::none) return;
    throw Error(QN_DEVICE_ERROR, "The server of ", device.name,
                loss == Loss::hung_up     ? " hung up"
                : loss == Loss::timed_out ? " stopped answering"
                                          : " did not answer after Ctrl-C",
                ", and what it held is lost. Restart it, and open the model again.",
                loss == Loss::timed_out
                    ? " If it is only slow, raise QWEN3NEXT_RPC_TIMEOUT from its 30 seconds."
                    : "");
}

void change_remote_memory(const std::function<bool()>& change) {
    const std::unique_lock lock(remote_memory);
    ++n_remote_frees;  // stands if `change` throws
    if (!change()) --n_remote_frees;
}

void use_remote_memory(const std::function<void(uint64_t)>& step) {
    const std::shared_lock lock(remote_memory);
    step(n_remote_frees);
}

}  // namespace qn
