// The chunked delta rule. Over a chunk with entry state S, rows as tokens, G = cumsum(g), and
// D[i, j] = exp(g[j + 1] + ... + g[i]) on and below the diagonal:
//
//   prepare, all chunks at once   T = (I + strictly_lower(beta K K^T * D))^-1 beta;   P = Q K^T * D
//   scan, chunk after chunk       U = T (V - exp(G) K S);   O = exp(G) Q S + P U
//                                 S = exp(G[last]) S + K^T (D[last] U)
//   finish, for the net           y = rmsnorm(O) silu(z)
#pragma once

#include <cuda_fp16.h>

#include "ops/cuda/delta/delta.h"

namespace qn::cuda {

// A token for each lane, so that one warp solves a chunk's triangular system in float32 registers.
inline constexpr int kChunkTokens = 32;

// The value columns that one warp scans.
inline constexpr int kWarpColumns = 16;

// An upper triangular matrix as its three 16 x 16 tiles, each in the order that ldmatrix reads.
struct alignas(16) Triangle {
    __half tiles[3][2][16][8];  // [row / 16 + column / 16][column / 8 % 2][row % 16][column % 8]
};

// One chunk of one value head.
struct alignas(32) ChunkMatrices {
    Triangle t, p;                   // transposed
    float from_start[kChunkTokens];  // exp(G)
    float to_end[kChunkTokens];      // D[last]
    float value_unit;                // of the net's V
};

// What prepare leaves for scan. Sequences are padded to whole chunks.
struct Chunks {
    int count;                // of each sequence
    __half* qk;               // [seq][key head][chunk][q, k][kChunkTokens][dim]
    ChunkMatrices* matrices;  // [seq][value head][chunk]
    __half* values;           // the net's V, which scan replaces by O: [token][value_width]
    float* output_units;      // of that O: [seq][chunk][value_width / kWarpColumns]
};

void prepare_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream);
void scan_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream);
void finish_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream);

}  // namespace qn::cuda
