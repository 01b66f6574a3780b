#include <algorithm>

#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

Resources Resources::of(const Gpu& gpu, int n_tokens, int n_spare) {
    const bool is_roomy = gpu.has_bulk_copy && gpu.shared_bytes > kPortableSharedBytes;
    const bool is_lone = n_tokens == 1;
    Resources r{};
    r.most_tokens = is_roomy ? kProgramTokens : 4;
    r.n_blocks = gpu.n_sms - n_spare;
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
    r.ahead_bytes = is_roomy && is_lone ? gpu.l2_bytes / 3 / r.n_blocks : 0;
    return r;
}

}  // namespace qn::cuda::program
