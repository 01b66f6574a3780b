// The delta rule over one chunk of tokens, as matrix products. With tokens as rows, entry state S,
// D[i][j] = exp(g[j+1] + ... + g[i]) for j <= i, e[i] = exp(g[0] + ... + g[i]), d = D's last row:
//
//   W = V - e (K S)                A = beta (K K^T) D, below the diagonal
//   U = (I + A)^-1 (beta W)        O = e (Q S) + ((Q K^T) D) U
//   S' = e[last] S + K^T (d U)
//
// The three products with S cost what the plain recurrence does, but run from registers. The rest
// grows with the chunk, so a chunk is short. Padding has k = q = v = 0 and g = beta = 0.
#pragma once

#include "ops/cpu/lookahead.h"
#include "ops/cpu/worker.h"

namespace qn::cpu::QN_ISA {

inline constexpr int kChunk = kBlock;

// A matrix with a column for each token of a chunk.
QN_INLINE Matrix by_token(float* data) { return {data, kChunk}; }

struct Square {
    alignas(64) float at[kChunk][kChunk];

    QN_INLINE Matrix matrix() const { return by_token(const_cast<float*>(at[0])); }
};

// A key head's part of a chunk.
struct ChunkKeys {
    ChunkKeys(Arena& arena, int key_dim);

    // Derives the rest from q and k.
    void prepare();

    const int width;  // key_dim, padded
    const Matrix q, k;
    float *const q_by_token, *const k_by_token;  // Q^T, K^T
    Square kk, qk;                               // K K^T, Q K^T
};

// A value head's part. The products take a range of columns, which are independent of each other.
struct ChunkValues {
    ChunkValues(Arena& arena, int value_dim);

    // Derives the decays and squares from g and beta.
    void prepare(const ChunkKeys& keys);

    void find_w(const ChunkKeys& keys, Matrix state, int column, int count);
    void find_u(int column, int count);
    void find_o(const ChunkKeys& keys, Matrix state, int column, int count);
    void find_state(const ChunkKeys& keys, Matrix state, Matrix next, int column, int count,
                    Lookahead& ahead) const;

    // An update of the state fetches ahead once for each block of rows in each panel.
    void pace(const ChunkKeys& keys, Lookahead& ahead) const {
        ahead.pace(width / kPanel * (keys.width / kBlock));
    }

    const float* d() const { return decay.at[kChunk - 1]; }

    const int width;  // value_dim, padded
    const Matrix v, w, u, decayed_u, o;
    float g[kChunk], beta[kChunk], e[kChunk];
    Square decay;    // D
    Square inverse;  // (I + A)^-1
    Square solve;    // the same, its columns times beta
    Square attend;   // (Q K^T) D
};

}  // namespace qn::cpu::QN_ISA
