// The backward pass of one chunk, in the terms of chunk.h. With P = (Q K^T) D and T = (I + A)^-1:
//
//   dU = P^T dO + d (K dS')        X = T^T dU        dV = beta X
//   dP = dO U^T                    dA = -X U^T, below the diagonal        M = beta dA D
//   dQ = (e dO) S^T + (dP D) K
//   dK = d (U dS'^T) - (e dV) S^T + (dP D)^T Q + (M + M^T) K
//   dS = e[last] dS' + Q^T (e dO) - K^T (e dV)
//
// The gradient of g[t] is the sum over just those decays that span t, so nothing has to cancel.
#pragma once

#include "ops/cpu/delta/chunk.h"

namespace qn::cpu::QN_ISA {

class ChunkGradients {
public:
    ChunkGradients(Arena& arena, int key_width, int value_width);

    // Needs d_o, and `values` with its w and u. Takes d_state from the chunk's exit to its entry.
    void find(const ChunkKeys& keys, const ChunkValues& values, Matrix state, Matrix d_state,
              Lookahead& ahead);

    const Matrix d_o, d_v;
    const Matrix d_q_by_token, d_k_by_token;
    float d_g[kChunk], d_beta[kChunk];

private:
    void through_solve(const ChunkKeys& keys, const ChunkValues& values, Matrix d_state);
    void through_states(const ChunkKeys& keys, const ChunkValues& values, Matrix state,
                        Matrix d_state);
    void through_squares(const ChunkKeys& keys, const ChunkValues& values);

    const Matrix d_u_, x_;
    const Matrix d_qs_, d_ks_;  // of Q S and K S: e dO and -e dV
    const Matrix u_by_token_, transposed_;
    // Of the logarithms of e and d.
    float d_entry_[kChunk], d_exit_[kChunk];
};

}  // namespace qn::cpu::QN_ISA
