// One layer's memory of the sequences in a step. Ops update it in place.
#pragma once

#include "base/tensor.h"

namespace qn {

// Float32 and contiguous.
struct DeltaState {
    Tensor conv;       // [channels, kernel - 1, seqs]: the last inputs, oldest first
    Tensor recurrent;  // [key_dim, value_dim, n_value, seqs]: S transposed, as ggml keeps it
};

// F16 or Q8_0, each on its own, and contiguous. Rows past a sequence's length hold finite
// leftovers.
struct KvCache {
    Tensor k, v;  // [dim n_kv, capacity, seqs]; capacity is a multiple of kKvBucket
};

inline constexpr int kKvBucket = 256;

}  // namespace qn
