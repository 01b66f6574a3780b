// What we know of ggml's RPC protocol, whose version a server must match exactly.
//
// A request is a command, a size and that many bytes. Some have a reply: a size and that many
// bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace qn::rpc {

enum Command : uint8_t {
    kAllocate = 0,
    kGetAlignment = 1,
    kGetMaxSize = 2,
    kGetBase = 3,
    kSetTensor = 6,
    kSetTensorByHash = 7,
    kGetTensor = 8,
    kCopyTensor = 9,
    kCompute = 10,
    kGetMemory = 11,
    kGetAllocSize = 13,
    kHello = 14,
    kCountDevices = 15,
    kRecompute = 16,
    kGetTensor2d = 19,
};

// A hello offers faster transports; its reply has a version and flags before the same.
inline constexpr size_t kOfferBytes = 24, kVersionBytes = 4;
using HelloReply = std::array<uint8_t, kVersionBytes + kOfferBytes>;

}  // namespace qn::rpc
