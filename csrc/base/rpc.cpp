#include "base/rpc.h"

#include <ggml-cpp.h>
#include <ggml-rpc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "base/log.h"
#include "base/socket.h"

namespace qn {
namespace {

constexpr std::chrono::seconds kPatience{4};

// A request is a command, a size and that many bytes; a reply is a size and that many bytes.
constexpr uint8_t kHello = 14, kDeviceCount = 15;
// A hello offers faster transports; its reply has a version and flags before the same.
constexpr size_t kOfferBytes = 24, kHelloReplyBytes = 4 + kOfferBytes;

struct Connection {
    ggml_backend_reg_t server;
    size_t n_devices;
    ggml_backend_ptr holder;  // ggml hangs up when no back end or buffer is left
};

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
bool ask(Socket& socket, uint8_t command, uint64_t n_zeros, void* reply, uint64_t reply_bytes) {
    std::vector<uint8_t> request(1 + sizeof n_zeros + n_zeros);
    request[0] = command;
    std::memcpy(&request[1], &n_zeros, sizeof n_zeros);
    uint64_t size = 0;
    return socket.send(request.data(), request.size()) && socket.receive(&size, sizeof size) &&
           size == reply_bytes && socket.receive(reply, reply_bytes);
}

// ggml waits for ever on a silent server and aborts on a foreign one, so we greet it first.
// Returns its number of devices.
uint32_t probe(const Address& address, Deadline deadline) {
    const auto no_reply = [&] {
        return std::runtime_error(
            std::chrono::steady_clock::now() >= deadline
                ? "it does not answer. A server takes one client at a time, and may have another"
                : "it does not speak ggml's protocol. Check the port, and the server's version");
    };
    // A busy server would answer a greeting after we have left, and die of SIGPIPE. An empty call
    // needs no answer, and shows whether it is free.
    if (!Socket(address, deadline).hang_up()) throw no_reply();
    Socket socket(address, deadline);
    std::array<uint8_t, kHelloReplyBytes> hello{};
    if (!ask(socket, kHello, kOfferBytes, hello.data(), hello.size())) throw no_reply();

    // Even the last number matters: it changes with the numbering of the ops.
    const std::string theirs = join(+hello[0], '.', +hello[1], '.', +hello[2]);
    const std::string ours =
        join(RPC_PROTO_MAJOR_VERSION, '.', RPC_PROTO_MINOR_VERSION, '.', RPC_PROTO_PATCH_VERSION);
    if (theirs != ours) {
        throw std::runtime_error(join("its protocol has version ", theirs, " and ours ", ours,
                                      ". Build it from the same version of llama-cpp-python"));
    }
    uint32_t n_devices = 0;
    if (!ask(socket, kDeviceCount, 0, &n_devices, sizeof n_devices)) throw no_reply();
    if (n_devices == 0) throw std::runtime_error("it offers no device");
    return n_devices;
}

std::shared_ptr<const Connection> connect(ggml_backend_reg_t rpc, const Address& address,
                                          Deadline deadline) {
    // A server would not answer a probe while it serves us. Its address identifies it, whatever it
    // is called.
    static std::mutex mutex;
    static std::map<std::string, std::weak_ptr<const Connection>> connections;
    const std::string endpoint = join(address.ip, ':', address.port);
    const auto started = std::chrono::steady_clock::now();
    const std::lock_guard lock(mutex);
    if (auto connection = connections[endpoint].lock()) return connection;

    const size_t n_devices =
        probe(address, deadline + (std::chrono::steady_clock::now() - started));
    const auto add_server = reinterpret_cast<decltype(&ggml_backend_rpc_add_server)>(
        ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
    take_library_errors();
    const ggml_backend_reg_t server = add_server(endpoint.c_str());
    ggml_backend_ptr holder(
        server ? ggml_backend_dev_init(ggml_backend_reg_dev_get(server, 0), nullptr) : nullptr);
    if (!holder) throw std::runtime_error(take_library_errors());
    keep_alive(address);

    // ggml remembers the devices that it first found there.
    auto connection = std::make_shared<const Connection>(Connection{
        server, std::min(n_devices, ggml_backend_reg_dev_count(server)), std::move(holder)});
    connections[endpoint] = connection;
    return connection;
}

}  // namespace

std::vector<Device> connect_rpc(const std::string& endpoint) {
    const auto [host, port] = parse(endpoint);
    const ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    if (!rpc) throw missing_back_end("RPC", "GGML_RPC");

    std::shared_ptr<const Connection> connection;
    try {
        const Deadline deadline = std::chrono::steady_clock::now() + kPatience;
        connection = connect(rpc, {resolve(host, deadline), port}, deadline);
    } catch (const std::runtime_error& error) {
        throw Error(QN_DEVICE_ERROR, "Cannot use the RPC server ", endpoint, ": ", error.what(),
                    '.');
    }
    std::vector<Device> devices;
    for (size_t i = 0; i < connection->n_devices; ++i) {
        const std::string name = i == 0 ? "rpc:" + endpoint : join("rpc:", endpoint, '/', i);
        devices.push_back({ggml_backend_reg_dev_get(connection->server, i), DeviceKind::rpc, int(i),
                           name, connection});
    }
    return devices;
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
