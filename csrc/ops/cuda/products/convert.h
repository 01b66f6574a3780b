// Turns tokens and float32 weights into operands of the half-precision tensor cores.
#pragma once

#include "ops/cuda/products/products.h"

namespace qn::cuda {

// Lane t of every four decodes consecutive weights of quarter t. A sum may run in any order, so the
// inputs move instead of the weights: the quarters of a chunk take turns, two inputs at a time.
// This is the input at a position of such a row.
constexpr int input_at(int position) {
    const int within = position % kChunk;
    return position - within + within / 2 % 4 * kQuarter + within / 8 * 2 + within % 2;
}

// Rows are scaled to this size at most. It is far from both ends of the range of halves, so that
// products can also be summed in halves.
inline constexpr float kInputRange = 32;

// Each row gets a scale, which undoes that. With `shares_scale` all get the same one, from the
// bound that their norm sets. Clears `counters` on the way.
struct Conversion {
    ProductInput input;
    int n_in;
    uint16_t* halves;  // rows of whole chunks
    float* scales;
    bool shares_scale = false;
    int* counters = nullptr;
    int n_counters = 0;
};

void convert(const Conversion& c, void* stream);

// Later kernels may read the result before their wait, as they do other weights.
void round_to_halves(const Matrix& floats, void* halves, void* stream);

}  // namespace qn::cuda
