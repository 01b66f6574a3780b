// Decodes a Q8_0 cache for a prefill.
#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/attention/q8.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 256, kPerThread = 8;
constexpr int kOverrun =
    128;  // rows past the last token that a tile may cover, which must be finite

__global__ void __launch_bounds__(kThreads)
    expand(const AttentionArgs args, const Q8Block* from, uint4* to) {
    const int n_rows = min(args.positions[args.n_tokens - 1] + kOverrun, args.n_kv);
    const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    wait_for_inputs();
    if (i * kPerThread >= int64_t(n_rows) * args.heads.n_kv * args.heads.dim) return;
    const Q8Block& block = from[i / 4];
    const auto* pairs = reinterpret_cast<const uint16_t*>(block.codes) + i % 4 * 4;
    const uint2 low = expand_codes(pairs[0] | uint32_t(pairs[1]) << 16, block.scale);
    const uint2 high = expand_codes(pairs[2] | uint32_t(pairs[3]) << 16, block.scale);
    to[i] = {low.x, low.y, high.x, high.y};
}

}  // namespace

void expand_cache(const AttentionArgs& args, const CacheRows& from, char* to, void* stream) {
    const int64_t size = int64_t(args.n_kv) * args.heads.n_kv * args.heads.dim;
    launch(expand, {unsigned(ceil_div<int64_t>(size, kThreads * kPerThread)), kThreads}, stream,
           args, reinterpret_cast<const Q8Block*>(from.data), reinterpret_cast<uint4*>(to));
}

}  // namespace qn::cuda
