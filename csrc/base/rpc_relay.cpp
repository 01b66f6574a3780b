#include "base/rpc_relay.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/interrupts.h"

namespace qn::rpc {
namespace {

constexpr size_t kPieceBytes = 256 << 10;
constexpr size_t kSizeBytes = sizeof(uint64_t), kHeadBytes = 1 + kSizeBytes;

uint64_t word_at(const char* bytes) {
    uint64_t word;
    std::memcpy(&word, bytes, sizeof word);
    return word;
}

// A reply's size, and its first words as a lost server gives them. The rest are zeros.
struct StandIn {
    uint64_t size;
    std::array<uint64_t, 2> words{};
};

// The sizes that a request names are its last words.
std::optional<StandIn> stand_in_for(Command command, const char* request_end) {
    const auto from_end = [&](int n) { return word_at(request_end - n * sizeof(uint64_t)); };
    constexpr uint64_t kPage = 4096;  // ggml asserts on a null address, and on an odd alignment
    switch (command) {
        case kAllocate:
            return StandIn{16, {kPage, from_end(1)}};
        case kGetAlignment:
        case kGetBase:
            return StandIn{8, {kPage}};
        case kGetMaxSize:
            return StandIn{8, {uint64_t(1) << 40}};
        case kGetAllocSize:
            return StandIn{8};
        case kGetMemory:
            return StandIn{16};
        case kCountDevices:
            return StandIn{4};
        case kSetTensorByHash:
        case kCopyTensor:
            return StandIn{1, {1}};  // done
        case kGetTensor:
            return StandIn{from_end(1)};
        case kGetTensor2d:
            return StandIn{from_end(3) * from_end(2)};
        default:
            return std::nullopt;
    }
}

}  // namespace

Relay::Relay(Socket server, const HelloReply& hello, Seconds timeout)
    : server_(std::move(server)),
      listener_(Socket::listen_on_loopback()),
      port_(listener_->port()),
      hello_(hello),
      timeout_(timeout),
      patience_([this](Seconds silence) { return may_wait(silence); }),
      piece_(kHeadBytes + kPieceBytes) {
    // RDMA would go past us.
    std::fill(hello_.begin() + kVersionBytes, hello_.end(), 0);
    server_->keep_alive();
}

void Relay::start(const std::shared_ptr<Relay>& relay) {
    std::thread([relay] { relay->run(); }).detach();
}

// ggml connects once to count the devices, and again to use them.
void Relay::run() {
    while (!sealed_) {
        std::optional<Socket> client = listener_->accept([this](Seconds) { return !sealed_; });
        if (!client) break;
        while (pass_request(*client)) {
            if (sealed_) listener_.reset();
        }
    }
    listener_.reset();
    server_.reset();
}

// False when the client has left.
bool Relay::pass_request(Socket& client) {
    char* const head = piece_.data();
    char* const body = head + kHeadBytes;
    if (!client.receive(head, kHeadBytes, {})) return false;
    const auto command = Command(head[0]);
    const uint64_t size = word_at(head + 1);
    interrupts_before_ = count_interrupts();

    uint64_t done = 0;
    size_t count;
    do {
        count = std::min<uint64_t>(size - done, kPieceBytes);
        if (!client.receive(body, count, {})) return false;
        const char* const first = done == 0 ? head : body;
        if (command != kHello) to_server(first, body + count - first);
    } while ((done += count) < size);

    if (command == kSetTensor) input_bytes_ += size;
    if (command == kCompute || command == kRecompute) is_computing_ = true;
    if (command != kHello) return pass_reply(client, command, body + count);
    const uint64_t reply_bytes = hello_.size();
    return client.send(&reply_bytes, kSizeBytes, {}) && client.send(hello_.data(), reply_bytes, {});
}

bool Relay::pass_reply(Socket& client, Command command, const char* request_end) {
    const std::optional<StandIn> stand_in = stand_in_for(command, request_end);
    if (!stand_in) return true;
    const uint64_t size = stand_in->size;
    if (uint64_t theirs; from_server(&theirs, kSizeBytes) && theirs != size) lose(Loss::hung_up);

    char* const head = piece_.data();
    char* const body = head + kSizeBytes;
    std::memcpy(head, &size, kSizeBytes);
    uint64_t done = 0;
    size_t count;
    do {
        count = std::min<uint64_t>(size - done, kPieceBytes);
        if (!from_server(body, count)) {
            std::memset(body, 0, count);
            std::memcpy(body, stand_in->words.data(), sizeof stand_in->words);
        }
        const char* const first = done == 0 ? head : body;
        if (!client.send(first, body + count - first, {})) return false;
    } while ((done += count) < size);

    has_computed_ |= std::exchange(is_computing_, false);
    input_bytes_ = 0;
    return true;
}

void Relay::to_server(const char* data, size_t size) {
    if (server_ && !server_->send(data, size, patience_)) lose(Loss::hung_up);
}

bool Relay::from_server(void* data, size_t size) {
    if (server_ && !server_->receive(data, size, patience_)) lose(Loss::hung_up);
    return server_.has_value();
}

// A server that computes is as silent as a frozen one, so the limit grows with the work that it was
// given: a token's input is 8 to 20 kB, which earns seconds. Its first graph may compile kernels.
bool Relay::may_wait(Seconds silence) {
    constexpr double kInputBytesPerTimeout = 128 << 10, kMostTimeouts = 60, kFirstTimeouts = 3;
    const double work =
        is_computing_ ? std::min(double(input_bytes_) / kInputBytesPerTimeout, kMostTimeouts) : 0;
    const double warm_up = is_computing_ && !has_computed_ ? kFirstTimeouts : 0;
    // After one Ctrl-C a sound server may still finish its step, which keeps the model.
    const uint32_t interrupts = count_interrupts() - interrupts_before_;
    const Seconds limit = interrupts == 0   ? timeout_ * (1 + work + warm_up)
                          : interrupts == 1 ? timeout_ * (1 + work) / 10
                                            : Seconds(1);
    if (silence < limit) return true;
    loss_ = interrupts == 0 ? Loss::timed_out : Loss::interrupted;
    return false;
}

void Relay::lose(Loss loss) {
    if (loss_ == Loss::none) loss_ = loss;
    server_.reset();
}

}  // namespace qn::rpc
