// Lowers the two ops of an attention layer.
#include "ops/cuda/attention/attention.h"
#include "ops/cuda/gpu.h"
#include "ops/cuda/tier.h"

namespace qn::cuda {
namespace {

bool covers(const AttentionHeads& heads, const Batch& batch) {
    return AttentionWidths::has(heads.dim) && batch.n_seqs <= kMaxGridHeight;
}

// Its addresses are valid once the graph is allocated, and its shapes at once.
CachedTokens cached_tokens(const AttentionHeads& heads, const Batch& batch, Tensor positions,
                           const KvCache& cache) {
    const auto rows = [](Tensor t) {
        return CacheRows{row<char>(t), t->type == GGML_TYPE_Q8_0, int64_t(t->nb[1]),
                         int64_t(t->nb[2])};
    };
    return {heads,         batch.n_seqs, batch.n_tokens, row<int32_t>(positions),
            rows(cache.k), rows(cache.v)};
}

}  // namespace

Tensor CudaTier::qk_norm_rope(Builder& builder, const QkNormRope& op) {
    const Batch batch = builder.batch();
    const AttentionHeads heads = op.weights.heads;
    if (!covers(heads, batch)) return nullptr;
    const Tensor positions = builder.positions();
    const auto run = [=](const Call& call) {
        const Norm &q_norm = op.weights.q_norm, &k_norm = op.weights.k_norm;
        norm_rope_store({cached_tokens(heads, batch, positions, op.cache), rows_of(op.q_gate),
                         rows_of(op.k), rows_of(op.v), row(q_norm.weight), row(k_norm.weight),
                         q_norm.eps, k_norm.eps, row(call.out)},
                        call.stream);
    };
    return builder.kernel(GGML_TYPE_F32, {heads.dim * heads.n_query, batch.size()},
                          {op.q_gate, op.k, op.v, positions}, run);
}

Tensor CudaTier::attention(Builder& builder, const Attention& op) {
    const Batch batch = builder.batch();
    if (!covers(op.heads, batch) || !has_aligned_rows(op.q) || !has_aligned_rows(op.q_gate))
        return nullptr;
    const Tensor positions = builder.positions();
    const auto args = [=](float* y) {
        return AttentionArgs{cached_tokens(op.heads, batch, positions, op.cache), batch.n_kv,
                             rows_of(op.q), rows_of(op.q_gate), y};
    };
    const auto run = [=](const Call& call) {
        attend(args(row(call.out)), call.workspace, call.stream);
    };
    return builder.kernel(GGML_TYPE_F32, {op.heads.dim * op.heads.n_query, batch.size()},
                          {op.q, op.q_gate, positions}, run, attend_workspace(args(nullptr)));
}

}  // namespace qn::cuda
