// The model, written once in fused ops.
#pragma once

#include "ops/ops.h"
#include "state/memory.h"

namespace qn {

// The state of the sequences in one step, layer by layer.
struct Sequences {
    const Memory& memory;
    ggml_context* ctx;
    int first_slot, count;

    DeltaState delta(int layer) const { return memory.delta_state(ctx, layer, first_slot, count); }
    KvCache cache(int layer) const { return memory.kv_cache(ctx, layer, first_slot, count); }
};

// From embeddings [n_embd, tokens] to logits [n_vocab, rows], advancing the sequences. Null for
// QN_LOGITS_NONE.
Tensor transformer(Ops& ops, Tensor x, const Weights& weights, const Sequences& sequences,
                   qn_logits_mode wanted);

}  // namespace qn
