// What the chunked delta rule's two passes share, in the terms of chunked.cpp.
#pragma once

#include "ops/portable/delta_forms.h"
#include "ops/portable/nodes.h"

namespace qn::portable {

// Masks [kChunk, kChunk].
Tensor lower(Builder& b);
Tensor strictly_lower(Builder& b);

Tensor transposed(Builder& b, Tensor x);

// Orders of [width, heads, kChunk, chunks] that make tokens the rows, or the columns, of matrices.
inline constexpr std::array<int, 4> kRows{0, 2, 1, 3}, kColumns{2, 0, 1, 3};

// Cuts the tokens of x into chunks, which become its last dimension.
Tensor in_chunks(Builder& b, Tensor x, int64_t n_tokens, int64_t n_heads, std::array<int, 4> order);
Tensor chunk_of(Builder& b, Tensor x, int index);

// Each value head's matrix times its key head's, element by element.
Tensor times_shared(Builder& b, Tensor each, Tensor shared);

using Product = Tensor (*)(Builder&, Tensor, Tensor);

// Everything that does not depend on the state, for all chunks. C is kChunk.
struct Chunks {
    Chunks(Builder& b, const DeltaRule& op, Product multiply);

    Tensor q, k;          // [key_dim, C, n_key]; q is scaled
    Tensor k_transposed;  // [C, key_dim, n_key]
    Tensor kk;            // [C, C, n_key]: strictly_lower(K K^T)
    Tensor v_transposed;  // [C, value_dim, n_value]
    Tensor beta;          // [C, 1, n_value]
    Tensor decay;         // [C, 1, n_value]: exp(G)
    Tensor whole_decay;   // [1, 1, n_value]: exp(G[last])
    Tensor d;             // [C, C, n_value]
    Tensor last_decay;    // [C, 1, n_value]: D[last]
    Tensor inverse;       // [C, C, n_value]: (I + A)^-1
    Tensor solver;        // [C, C, n_value]: (I + A)^-1 beta
    Tensor scores;        // [C, C, n_value]: (Q K^T) D
};

}  // namespace qn::portable
