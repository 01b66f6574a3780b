// The gated delta rule on the GPU, alone (ops/delta_rule.h) or as the whole net (ops/delta_net.h).
#pragma once

#include <cstddef>

#include "model/weights.h"
#include "ops/cuda/head_width.h"
#include "ops/cuda/rows.h"

namespace qn::cuda {

// Keys and values are equally wide.
using DeltaWidths = HeadWidths<32, 64, 128>;
inline constexpr int kMaxConvTaps = 4;

// What the net adds around the rule.
struct DeltaNetArgs {
    int n_taps;
    const float *conv, *a, *dt, *norm;
    float eps;
    float* conv_state;
    Rows z;
};

// For the net, q, k, v, g and beta are the raw projections. Rows of q, k, v and z are 16-byte
// aligned.
struct DeltaArgs {
    DeltaHeads heads;
    int n_seqs, n_tokens;
    Rows q, k, v, g, beta;
    float scale;
    float *state, *y;
    bool is_net;
    DeltaNetArgs net;  // all zeros for the rule alone
};

// One token of each sequence, in float32. `counters` holds a zero for each key head of each
// sequence, and does so again afterwards.
void delta_step(const DeltaArgs& args, unsigned* counters, void* stream);

// Any number of tokens, with half-precision operands on the tensor cores.
size_t delta_chunks_workspace(const DeltaArgs& args);
void delta_chunks(const DeltaArgs& args, void* workspace, void* stream);

}  // namespace qn::cuda
