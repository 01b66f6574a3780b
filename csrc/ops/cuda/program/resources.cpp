#include <algorithm>

#include "ops/cuda/program/pass.h"

#include <cstdlib>  // KNOB
namespace qn::cuda::program {
inline int knob(const char* n, int d) {
    const char* s = std::getenv(n);
    return s ? std::atoi(s) : d;
}  // KNOB

Resources Resources::of(const Gpu& gpu, int n_tokens) {
    const bool is_roomy = gpu.has_bulk_copy && gpu.shared_bytes > kPortableSharedBytes;
    const bool is_lone = n_tokens == 1;
    Resources r{};
    r.most_tokens = is_roomy ? kProgramTokens : 4;
    // The attention between two programs starts early on the multiprocessors that they leave it,
    // and the second on those that the first has left.
    r.n_blocks = gpu.n_sms - (gpu.has_early_launch && is_lone ? gpu.n_sms / 64 : 0);
    // A large ring needs few pieces, and one warp keeps it full. A small one needs many, which a
    // lone warp would be too slow to prepare. So do the down matrices of several tokens.
    r.has_bulk_copy = gpu.has_bulk_copy;
    r.n_fetchers = !is_roomy ? kMaxFetchers : is_lone ? 1 : 2;
    r.n_multipliers = kWarps - kFinishers - 1 - r.n_fetchers;
    // Two crews are faster than a batch of two, provided that L2 serves the second.
    r.least_batch = gpu.l2_bytes >= 32 << 20 ? 3 : 2;

    r.input_bytes = std::max(kMaxMultipliers * kChunkInputBytes, n_tokens * kTokenInputBytes);
    const int round_rows = is_roomy ? 128 : 64;
    r.n_terms = std::max(1920, round_rows * (n_tokens * kTokenChunks + 4));
    const int ring_bytes = int(gpu.shared_bytes) - fixed_shared_bytes() - r.input_bytes -
                           r.n_terms * int(sizeof(float));
    r.piece_bytes = ring_bytes * (is_roomy ? 26 : 18) / 100;
    r.window_bytes = is_roomy ? 48000 : ring_bytes;
    r.ahead_bytes = is_roomy && is_lone && knob("KQ", 1) ? gpu.l2_bytes / 3 / r.n_blocks : 0;
    if (!knob("KV", 1)) r.n_blocks = gpu.n_sms;  // KNOB
    return r;
}

}  // namespace qn::cuda::program
