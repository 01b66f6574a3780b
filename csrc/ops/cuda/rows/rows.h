// The ops that move whole rows: ops/take_rows.h and ops/pair_rows.h over raw pointers.
#pragma once

#include "ops/cuda/rows.h"

namespace qn::cuda {

void take_rows(Rows x, const int32_t* indices, int width, int count, float* y, void* stream);

struct PairArgs {
    int width, n_rows, n_carried;
    Rows embedded, x, carried;
    const int32_t* sources;
    const float *output_norm, *embedding_norm, *hidden_norm;
    float eps;
    float* y;
};

void pair_rows(const PairArgs& args, void* stream);

}  // namespace qn::cuda
