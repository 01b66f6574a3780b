// The slab form of a projection, for a batch of sequences or a short prompt.
#pragma once

#include "ops/cuda/launch.h"
#include "ops/cuda/products/convert.h"

namespace qn::cuda::slab {

inline constexpr int kRows = 16, kTokens = 16;  // of a tile
inline constexpr int kWarps = 8, kMaxBuffers = 3;

using WarpSums = float[kWarps][kTokens][kRows + 4];  // padded against bank conflicts

// A block takes some tiles of one matrix, whole rows of them.
struct Plan {
    Plan(const Projection& p, void* workspace);

    struct Share {
        int block_tiles;
        int n_buffers;  // of a warp, each for one chunk of a tile
    };

    Share shares[Projection::kMaxMatrices];
    MatrixBlocks blocks;
    int n_warps;                // that multiply
    int weights, shared_bytes;  // offsets; the warps' sums and the codebooks come first
    uint16_t* inputs;
    float* scales;
    size_t bytes;
};

void project(const Projection& p, const Plan& plan, void* stream);

}  // namespace qn::cuda::slab
