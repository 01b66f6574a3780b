#pragma once

#include "model/weights.h"

namespace qn {

// The prediction block's input: y = concat(embedding_norm(embedded), hidden_norm(h)), where h is
// carried[span] for a span's first row, and for the others output_norm(x) of the row before.
//   embedded, x [n_embd, rows]   carried [n_embd, spans]   y [2 n_embd, rows]
// x is null if every span has one row.
struct PairRows {
    Tensor embedded, x, carried;
    Tensor sources;  // int32 [rows]: h's row among those of `carried` followed by those of x
    Norm output_norm, embedding_norm, hidden_norm;
};

}  // namespace qn
