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
    const auto [q, mixed] = ops.rope_attention(q_gate, k, v, w, cache);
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

Tensor feed_forward(Ops& ops, Tensor x, const Layer& layer) {
    return std::visit([&](const auto& w) { return feed_forward(ops, x, w); }, layer.feed_forward);
}

}  // namespace

Tensor trunk(Ops& ops, Tensor x, const Weights& weights, const Layout& layout,
             const RowList& wanted) {
    ops.trace({{"embedding", x}});
    for (size_t i = 0; i < weights.layers.size(); ++i) {
        const Layer& layer = weights.layers[i];
        ops.set_trace_prefix(join("blk.", i, '.'));
        if (const auto* delta = std::get_if<DeltaWeights>(&layer.mixer)) {
            x = delta_layer(ops, x, *delta, std::get<DeltaState>(layout.layers[i]));
        } else {
            x = attention_layer(ops, x, std::get<AttentionWeights>(layer.mixer),
                                std::get<KvCache>(layout.layers[i]));
        }
        ops.trace({{"mixed", x}});

        // From the last mixer on, a row affects no other.
        if (i + 1 == weights.layers.size()) x = ops.take_rows(x, wanted);
        if (!x) break;
        x = feed_forward(ops, x, layer);
        ops.trace({{"out", x}});
    }
    ops.set_trace_prefix("");
    return x;
}

Tensor head(Ops& ops, Tensor x, const Norm& norm, Tensor matrix) {
    Tensor logits = ops.logits(x, norm, matrix);
    ops.trace({{"logits", logits}});
    return logits;
}

Tensor prediction_input(Ops& ops, Tensor embedded, Tensor x, Tensor carried,
                        const Weights& weights) {
    const PredictionBlock& block = *weights.prediction;
    Tensor pairs = ops.pair_rows({embedded, x, carried, nullptr, weights.output_norm,
                                  block.embedding_norm, block.hidden_norm});
    return ops.project_add(pairs, block.eh_proj, nullptr);
}

Tensor predict(Ops& ops, Tensor input, const PredictionBlock& block, const KvCache& cache) {
    Tensor x = attention_layer(ops, input, std::get<AttentionWeights>(block.layer.mixer), cache);
    return feed_forward(ops, x, block.layer);
}

void remember(Ops& ops, Tensor input, const PredictionBlock& block, const KvCache& cache) {
    const auto& w = std::get<AttentionWeights>(block.layer.mixer);
    const auto [k, v] = ops.norm_project(input, w.norm, {w.k, w.v});
    ops.qk_norm_rope(nullptr, k, v, w, cache);
}

}  // namespace qn
