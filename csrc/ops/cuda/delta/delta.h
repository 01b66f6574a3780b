// The gated delta rule on the GPU, alone (ops/delta_rule.h) or as the whole net (ops/delta_net.h).
#pragma once

#include <cstddef>

#include "model/weights.h"
#include "ops/cuda/head_width.h"
#include "ops/cuda/rows.h"
#include "state/layer_state.h"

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

    // The states of the sequences lie one after the other, unless the net has this table in device
    // memory. Its layer's arrays then start so many floats into each span's.
    const DeltaSpan* spans = nullptr;
    int conv_at = 0, recurrent_at = 0;
    int64_t record_at = 0;

    void set_layer(const DeltaState& layer) {
        conv_at = int(layer.state());
        recurrent_at = conv_at + int(layer.layout.recurrent());
        record_at = layer.record();
    }

    constexpr DeltaLayout layout() const { return {heads, net.n_taps}; }

    // With both states of one sequence at index 0. It reads the table.
    constexpr DeltaArgs of_sequence(int seq) const {
        DeltaArgs one = *this;
        if (spans) {
            one.state = spans[seq].states + recurrent_at;
            one.net.conv_state = spans[seq].states + conv_at;
        } else {
            one.state += int64_t(seq) * heads.value_width() * heads.key_dim;
            one.net.conv_state += is_net ? int64_t(seq) * (net.n_taps - 1) * heads.channels() : 0;
        }
        return one;
    }
};

// One token of each sequence, in float32. `counters` holds a zero for each key head of each
// sequence, and does so again afterwards.
void delta_step(const DeltaArgs& args, unsigned* counters, void* stream);

// The net on the table's spans, of up to kShortSpan tokens each. `counters` is as above.
void delta_short_spans(const DeltaArgs& args, unsigned* counters, void* stream);

// As ops/commit.h has it.
void delta_commit(const DeltaLayout& layout, int n_layers, const DeltaSpan* spans, int n_spans,
                  void* stream);

// Any number of tokens and no table, with half-precision operands on the tensor cores.
size_t delta_chunks_workspace(const DeltaArgs& args);
void delta_chunks(const DeltaArgs& args, void* workspace, void* stream);

}  // namespace qn::cuda
