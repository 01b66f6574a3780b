// Turns tokens into operands of the half-precision tensor cores.
#pragma once

#include "ops/cuda/products/products.h"

namespace qn::cuda {

// Lane t of every four decodes consecutive weights of quarter t. A sum may run in any order, so the
// inputs move instead of the weights: the quarters of a chunk take turns, kRun inputs at a time.
// Shared memory hands a lane pairs, and global memory eights.
inline constexpr int kSharedRun = 2, kGlobalRun = 8;

// The input at a position of such a row.
template <int kRun = kSharedRun>
constexpr int input_at(int position) {
    const int within = position % kChunk;
    return position - within + within / kRun % 4 * kQuarter + within / (4 * kRun) * kRun +
           within % kRun;
}

// With `scales`, a row is stretched over the range of halves and its scale undoes that; without, it
// must have a norm. Clears `counters` on the way.
struct Conversion {
    ProductInput input;
    int n_in;
    uint16_t* halves;  // rows of whole chunks
    float* scales;
    int* counters;
    int n_counters;
};

template <int kRun>
void convert(const Conversion& c, void* stream);

}  // namespace qn::cuda
