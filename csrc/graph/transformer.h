// The model, written once in fused ops.
#pragma once

#include "ops/ops.h"
#include "state/layout.h"

namespace qn {

// From embeddings to the residual stream after the last layer, advancing the step's sequences. Only
// the `wanted` rows come out; null if there are none.
Tensor trunk(Ops& ops, Tensor x, const Weights& weights, const Layout& layout,
             const RowList& wanted);

// Logits [n_vocab, rows].
Tensor head(Ops& ops, Tensor x, const Norm& norm, Tensor matrix);

// The prediction block's input, for tokens whose embeddings are given. See ops/pair_rows.h.
Tensor prediction_input(Ops& ops, Tensor embedded, Tensor x, Tensor carried,
                        const Weights& weights);

// The block's residual stream, which its head turns into guesses.
Tensor predict(Ops& ops, Tensor input, const PredictionBlock& block, const KvCache& cache);

// Only the block's keys and values, which is all that later guesses need of these tokens.
void remember(Ops& ops, Tensor input, const PredictionBlock& block, const KvCache& cache);

}  // namespace qn
