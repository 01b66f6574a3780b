#include "graph/transformer.h"

namespace qn {
namespace {

Tensor delta_layer(Ops& ops, Tensor x, const DeltaWeights& w, const DeltaState& state) {
    const auto [qkv, z, gates] = ops.norm_project(x, w.norm, {w.qkv, w.z, w.gates});
    Tensor mixed = ops.delta_net(qkv, z, gates, w, state);
    ops.trace({{"qkv", qkv}, {"z", z}, {"gates", gates}, {"delta_net", mixed}});
    return ops.project_add(mixed, w.out, x);
}

Tensor attention_layer(Ops& ops, Tensor x, const AttentionWeights& w, const KvCache& cache) {
    const auto [q_gate, k, v] = ops.norm_project(x, w.norm, {w.q_gate, w.k, w.v});
    Tensor q = ops.qk_norm_rope(q_gate, k, v, w, cache);
    Tensor mixed = ops.attention(q, q_gate, w.heads, cache);
    ops.trace({{"q_gate", q_gate}, {"k", k}, {"v", v}, {"q", q}, {"attention", mixed}});
    return ops.project_add(mixed, w.out, x);
}

Tensor feed_forward(Ops& ops, Tensor x, const ExpertWeights& w) {
    const Routing routing = ops.route(x, w);
    ops.trace({{"router", routing.logits}, {"shared_gate", routing.shared_logit}});
    return ops.experts(x, routing, w);
}

Tensor feed_forward(Ops& ops, Tensor x, const DenseWeights& w) {
    return ops.project_add(ops.gated_project(x, w.norm, w.mlp.gate, w.mlp.up), w.mlp.down, x);
}

}  // namespace

Tensor transformer(Ops& ops, Tensor x, const Weights& weights, const Sequences& sequences,
                   qn_logits_mode wanted) {
    ops.trace({{"embedding", x}});
    const int n_layer = int(weights.layers.size());
    for (int i = 0; i < n_layer; ++i) {
        const Layer& layer = weights.layers[i];
        ops.set_trace_prefix(join("blk.", i, '.'));
        if (const auto* delta = std::get_if<DeltaWeights>(&layer.mixer)) {
            x = delta_layer(ops, x, *delta, sequences.delta(i));
        } else {
            x = attention_layer(ops, x, std::get<AttentionWeights>(layer.mixer),
                                sequences.cache(i));
        }
        ops.trace({{"mixed", x}});

        // From the last mixer on, a token affects nothing but its own logits.
        if (i == n_layer - 1 && wanted == QN_LOGITS_NONE) return nullptr;
        if (i == n_layer - 1 && wanted == QN_LOGITS_LAST && sequences.count == 1)
            x = ops.last_token(x);

        x = std::visit([&](const auto& w) { return feed_forward(ops, x, w); }, layer.feed_forward);
        ops.trace({{"out", x}});
    }
    Tensor logits = ops.logits(x, weights.output_norm, weights.output);
    ops.set_trace_prefix("");
    ops.trace({{"logits", logits}});
    return logits;
}

}  // namespace qn
