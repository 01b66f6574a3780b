#include "base/socket.h"

#include <cerrno>
#include <future>
#include <stdexcept>
#include <system_error>
#include <thread>

#ifdef _WIN32
#include <winsock2.h>
#include <ws2tcpip.h>
#else
#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>
#endif

namespace qn {
namespace {

#ifdef _WIN32

using Handle = SOCKET;
constexpr int kInProgress = WSAEWOULDBLOCK, kWouldBlock = WSAEWOULDBLOCK, kSending = SD_SEND;

void start_sockets() {
    WSADATA ignored;
    WSAStartup(MAKEWORD(2, 2), &ignored);
}
int last_error() { return WSAGetLastError(); }
void close_handle(Handle handle) { closesocket(handle); }
void never_block(Handle handle) {
    u_long on = 1;
    ioctlsocket(handle, FIONBIO, &on);
}
int poll_one(pollfd& request, int milliseconds) { return WSAPoll(&request, 1, milliseconds); }

#else

using Handle = int;
constexpr int kInProgress = EINPROGRESS, kWouldBlock = EAGAIN, kSending = SHUT_WR;

void start_sockets() {}
int last_error() { return errno; }
void close_handle(Handle handle) { close(handle); }
void never_block(Handle handle) { fcntl(handle, F_SETFL, O_NONBLOCK); }
int poll_one(pollfd& request, int milliseconds) { return poll(&request, 1, milliseconds); }

#endif

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;
#endif

std::runtime_error failure(int code) {
    return std::runtime_error(std::system_category().message(code));
}

sockaddr_in native(const Address& address) {
    sockaddr_in result{};
    result.sin_family = AF_INET;
    result.sin_port = htons(address.port);
    inet_pton(AF_INET, address.ip.c_str(), &result.sin_addr);
    return result;
}

#ifdef __APPLE__
constexpr int kIdleOption = TCP_KEEPALIVE;
#else
constexpr int kIdleOption = TCP_KEEPIDLE;
#endif

intptr_t new_handle() {
    start_sockets();
    const auto handle = intptr_t(socket(AF_INET, SOCK_STREAM, 0));
    if (handle == -1) throw failure(last_error());
    return handle;
}

std::string look_up(const std::string& host) {
    addrinfo wanted{}, *found = nullptr;
    wanted.ai_family = AF_INET;
    wanted.ai_socktype = SOCK_STREAM;
    if (getaddrinfo(host.c_str(), nullptr, &wanted, &found) != 0) {
        throw std::runtime_error("no IPv4 address has that name");
    }
    char ip[INET_ADDRSTRLEN] = {};
    inet_ntop(AF_INET, &reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_addr, ip, sizeof ip);
    freeaddrinfo(found);
    return ip;
}

}  // namespace

// The resolver has no time limit, so it gets a thread that can be left behind.
std::string resolve(const std::string& host, Deadline deadline) {
    start_sockets();
    std::packaged_task<std::string()> task([host] { return look_up(host); });
    std::future<std::string> ip = task.get_future();
    std::thread(std::move(task)).detach();
    if (ip.wait_until(deadline) != std::future_status::ready) {
        throw std::runtime_error("looking up its name takes too long");
    }
    return ip.get();
}

Patience until(Deadline deadline) {
    return [deadline](Seconds) { return std::chrono::steady_clock::now() < deadline; };
}

Socket::Socket(intptr_t handle) : handle_(handle) {
    never_block(Handle(handle_));
    set(IPPROTO_TCP, TCP_NODELAY, 1);
}

// Once the other constructor has returned, throwing runs the destructor.
Socket::Socket(const Address& address, Deadline deadline) : Socket(new_handle()) {
    const sockaddr_in peer = native(address);
    if (connect(Handle(handle_), reinterpret_cast<const sockaddr*>(&peer), sizeof peer) == 0)
        return;
    if (last_error() != kInProgress) throw failure(last_error());
    if (!wait(/*for_writing=*/true, until(deadline))) {
        throw std::runtime_error("it accepts no connection: it is down, cut off, or busy");
    }
    int code = 0;
    socklen_t size = sizeof code;
    getsockopt(Handle(handle_), SOL_SOCKET, SO_ERROR, reinterpret_cast<char*>(&code), &size);
    if (code != 0) throw failure(code);
}

Socket::~Socket() {
    if (handle_ != -1) close_handle(Handle(handle_));
}

Socket Socket::listen_on_loopback() {
    Socket listener(new_handle());
    const auto handle = Handle(listener.handle_);
    const sockaddr_in own = native({kLoopback, 0});
    if (bind(handle, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0 ||
        listen(handle, 1) != 0) {
        throw failure(last_error());
    }
    return listener;
}

uint16_t Socket::port() const {
    sockaddr_in own{};
    socklen_t size = sizeof own;
    getsockname(Handle(handle_), reinterpret_cast<sockaddr*>(&own), &size);
    return ntohs(own.sin_port);
}

std::optional<Socket> Socket::accept(const Patience& patience) {
    if (!wait(/*for_writing=*/false, patience)) return std::nullopt;
    const auto handle = intptr_t(::accept(Handle(handle_), nullptr, nullptr));
    return handle == -1 ? std::nullopt : std::optional(Socket(handle));
}

bool Socket::wait(bool for_writing, const Patience& patience) const {
    const auto start = std::chrono::steady_clock::now();
    for (;;) {
        pollfd request{Handle(handle_), short(for_writing ? POLLOUT : POLLIN), 0};
        if (poll_one(request, /*milliseconds=*/patience ? 100 : -1) > 0) return true;
        if (patience && !patience(std::chrono::steady_clock::now() - start)) return false;
    }
}

bool Socket::send(const void* data, size_t size, const Patience& patience) {
    for (const char *next = static_cast<const char*>(data), *end = next + size; next < end;) {
        const auto count = ::send(Handle(handle_), next, int(end - next), kSendFlags);
        if (count > 0) {
            next += count;
        } else if (last_error() != kWouldBlock || !wait(/*for_writing=*/true, patience)) {
            return false;
        }
    }
    return true;
}

bool Socket::receive(void* data, size_t size, const Patience& patience) {
    for (char *next = static_cast<char*>(data), *end = next + size; next < end;) {
        const auto count = recv(Handle(handle_), next, int(end - next), 0);
        if (count > 0) {
            next += count;
        } else if (count == 0 || last_error() != kWouldBlock ||
                   !wait(/*for_writing=*/false, patience)) {
            return false;
        }
    }
    return true;
}

bool Socket::hang_up(const Patience& patience) {
    shutdown(Handle(handle_), kSending);
    return wait(/*for_writing=*/false, patience);
}

void Socket::keep_alive() {
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, kIdleOption, /*seconds=*/20);
    set(IPPROTO_TCP, TCP_KEEPINTVL, /*seconds=*/5);
    set(IPPROTO_TCP, TCP_KEEPCNT, 6);
}

void Socket::set(int level, int option, int value) {
    setsockopt(Handle(handle_), level, option, reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace qn
