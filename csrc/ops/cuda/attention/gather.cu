// Copies a sequence's pages into dense F16 rows, for a prefill.
#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/attention/q8.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 256, kPerThread = 8;

// The grid's second dimension counts pages. A last page's spare rows are finite, as tiles need.
__global__ void __launch_bounds__(kThreads)
    gather(const CacheRows cache, int page_size, uint4* to) {
    const int i = blockIdx.x * kThreads + threadIdx.x;
    const char* const rows = cache.pages[blockIdx.y] + cache.offset;
    start_next_grid();
    wait_for_inputs();
    if (i >= page_size) return;
    to += int64_t(blockIdx.y) * page_size + i;
    if (!cache.is_q8) return void(*to = reinterpret_cast<const uint4*>(rows)[i]);
    const Q8Block& block = reinterpret_cast<const Q8Block*>(rows)[i / 4];
    const auto* pairs = reinterpret_cast<const uint16_t*>(block.codes) + i % 4 * 4;
    const uint2 low = expand_codes(pairs[0] | uint32_t(pairs[1]) << 16, block.scale);
    const uint2 high = expand_codes(pairs[2] | uint32_t(pairs[3]) << 16, block.scale);
    *to = {low.x, low.y, high.x, high.y};
}

}  // namespace

void gather_cache(const AttentionArgs& args, const CacheRows& from, char* to, void* stream) {
    const int page_size = kPageTokens * args.heads.n_kv * args.heads.dim / kPerThread;
    const dim3 blocks(ceil_div(page_size, kThreads), args.n_kv / kPageTokens);
    launch(gather, {blocks, kThreads}, stream, from, page_size, reinterpret_cast<uint4*>(to));
}

}  // namespace qn::cuda
