// What the experts' two products share: a block takes some rows of one tile's expert.
#pragma once

#include "ops/cuda/gemm.cuh"

namespace qn::cuda::gemm {

inline int up_pitch(const Mixture& m) {
    return std::max({staged_pitch(m.gate[0]), staged_pitch(m.gate[1]), staged_pitch(m.up[0]),
                     staged_pitch(m.up[1])});
}

inline int down_pitch(const Mixture& m) {
    return std::max(staged_pitch(m.down[0]), staged_pitch(m.down[1]));
}

// The tile blockIdx.y. The shared expert's come first, as they are always full.
struct ExpertTile {
    int kind, expert;
    int n_tokens;  // zero past the last tile
    int pair;      // of token threadIdx.x

    __device__ __forceinline__ ExpertTile(const Mixture& m, const Dispatch& d) {
        const int index = int(blockIdx.y) - d.n_shared_tiles, mine = int(threadIdx.x);
        if (index < 0) {
            const int first = int(blockIdx.y) * d.tile_tokens;
            kind = Mixture::kShared, expert = 0;
            n_tokens = min(d.tile_tokens, m.input.n_tokens - first);
            pair = (first + mine) * m.n_slots() + m.n_used;
            return;
        }
        const int2 tile = at<int2>(d.tiles + index);
        kind = Mixture::kRouted, expert = tile.x, n_tokens = 0, pair = 0;
        if (index >= d.counts[m.n_experts]) return;
        n_tokens = min(d.tile_tokens, d.counts[expert] - tile.y);
        pair = d.members[expert * m.input.n_tokens + min(tile.y + mine, m.input.n_tokens - 1)];
    }
};

}  // namespace qn::cuda::gemm
