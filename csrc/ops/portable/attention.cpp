#include <algorithm>
#include <cmath>
#include <iterator>

#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"

namespace qn::portable {
namespace {

Tensor rope(Builder& b, Tensor x, const AttentionHeads& heads) {
    constexpr float kYarnFast = 32, kYarnSlow = 1;
    const RopeScaling& scaling = heads.rope_scaling;
    return ggml_rope_ext(b.ctx(), x, b.positions(), nullptr, heads.rope_dim, GGML_ROPE_TYPE_NEOX,
                         scaling.original_context, heads.rope_base, 1 / scaling.factor,
                         scaling.yarn ? 1 : 0, scaling.attention_factor, kYarnFast, kYarnSlow);
}

// Writes [width, tokens] to the tokens' rows, counted through all the sequences' caches.
Tensor store(Builder& b, Tensor cache, Tensor rows) {
    const Batch batch = b.batch();
    const int64_t capacity = cache->ne[1];
    Tensor indices = b.once("cache rows", [&] {
        return b.input(GGML_TYPE_I64, {batch.size()}, [=](const int32_t* positions, void* data) {
            for (int i = 0; i < batch.size(); ++i) {
                static_cast<int64_t*>(data)[i] = i / batch.n_tokens * capacity + positions[i];
            }
        });
    });
    // The write fuses with what precedes it only if its target is no view, as with a single slot.
    Tensor flat = cache->view_src;
    if (!flat || ggml_nrows(flat) != capacity) {
        flat = b.emit(reshape(b, cache, {cache->ne[0], capacity * batch.n_seqs}));
    }
    return b.emit(ggml_set_rows(b.ctx(), flat, rows, indices));
}

// F16 [n_kv, tokens, 1, seqs]: zero up to each token's position, then minus infinity.
Tensor causal_mask(Builder& b) {
    const Batch batch = b.batch();
    return b.once("causal mask", [&] {
        const Shape shape{batch.n_kv, batch.n_tokens, 1, batch.n_seqs};
        return b.input(GGML_TYPE_F16, shape, [=](const int32_t* positions, void* data) {
            const ggml_fp16_t hidden = ggml_fp32_to_fp16(-INFINITY);
            auto* row = static_cast<ggml_fp16_t*>(data);
            for (int i = 0; i < batch.size(); ++i, row += batch.n_kv) {
                std::fill(std::fill_n(row, positions[i] + 1, 0), row + batch.n_kv, hidden);
            }
        });
    });
}

// [dim, n_kv, kv heads, seqs]
Tensor cached_heads(Builder& b, Tensor cache, const AttentionHeads& heads) {
    Tensor rows =
        ggml_view_4d(b.ctx(), cache, heads.dim, heads.n_kv, b.batch().n_kv, cache->ne[2],
                     ggml_row_size(cache->type, heads.dim), cache->nb[1], cache->nb[2], 0);
    return axes(b, rows, {0, 2, 1, 3});
}

// For head widths and cache types that the device has no flash attention for.
Tensor attend_in_steps(Builder& b, Tensor q, Tensor k, Tensor v, Tensor mask, float scale) {
    ggml_context* ctx = b.ctx();
    if (ggml_is_quantized(k->type)) k = ggml_cast(ctx, k, GGML_TYPE_F32);
    if (ggml_is_quantized(v->type)) v = ggml_cast(ctx, v, GGML_TYPE_F32);
    Tensor weights = ggml_soft_max_ext(ctx, product(b, k, q), mask, scale, 0);
    return axes(b, product(b, dense(b, ggml_transpose(ctx, v)), weights), {0, 2, 1, 3});
}

// ggml's RPC client asks once how much room a node needs on the server, and reuses the answer for
// nodes with its shape and parameters. On a GPU that room grows with the cache, so say which it is
// in two parameters that no kernel reads.
void note_cache_size(Tensor attention) {
    int32_t* last = std::end(attention->op_params) - 2;
    last[0] = attention->src[1]->type;
    last[1] = int32_t(ggml_nrows(attention->src[1]));
}

}  // namespace

Tensor PortableTier::qk_norm_rope(Builder& b, const QkNormRope& op) {
    const AttentionWeights& w = op.weights;
    const int dim = w.heads.dim;
    const int64_t n_tokens = op.k->ne[1];
    Tensor q =
        b.emit(rope(b, rms_norm(b, split_heads(b, op.q_gate, dim, 2 * dim), w.q_norm), w.heads));
    store(b, op.cache.v, op.v);
    Tensor k = rope(b, rms_norm(b, split_heads(b, op.k, dim, dim), w.k_norm), w.heads);
    // A view, where a reshape would do, is what fuses with the norm, RoPE and the write.
    store(b, op.cache.k, ggml_view_2d(b.ctx(), k, op.k->ne[0], n_tokens, k->nb[2], 0));
    return b.emit(reshape(b, q, {dim * w.heads.n_query, n_tokens}));
}

Tensor PortableTier::attention(Builder& b, const Attention& op) {
    ggml_context* ctx = b.ctx();
    const AttentionHeads& heads = op.heads;
    const Batch& batch = b.batch();
    const float scale = 1 / std::sqrt(float(heads.dim));
    Tensor q = reshape(b, op.q, {heads.dim, heads.n_query, batch.n_tokens, batch.n_seqs});
    q = axes(b, q, {0, 2, 1, 3});
    Tensor k = cached_heads(b, op.cache.k, heads), v = cached_heads(b, op.cache.v, heads);

    Tensor y = ggml_flash_attn_ext(ctx, q, k, v, causal_mask(b), scale, 0, 0);
    ggml_prec_set_acc(y, GGML_PREC_F32);
    if (back_end(b) == DeviceKind::rpc) note_cache_size(y);
    if (!b.supports(y)) y = attend_in_steps(b, q, k, v, causal_mask(b), scale);
    y = b.emit(reshape(b, y, {heads.dim, heads.n_query * batch.size()}));

    // The gates are every second row of `dim`, provided that the tokens' rows are adjacent.
    Tensor gates = ggml_view_2d(ctx, dense(b, op.q_gate), heads.dim, y->ne[1],
                                2 * heads.dim * sizeof(float), heads.dim * sizeof(float));
    // Moved ahead of the attention, the sigmoid would no longer fuse with the product.
    Tensor opened = ggml_sigmoid(ctx, after(y, gates));
    if (!b.supports(opened)) opened = ggml_sigmoid(ctx, dense(b, gates));
    return b.emit(reshape(b, ggml_mul(ctx, opened, y), {op.q->ne[0], op.q->ne[1]}));
}

}  // namespace qn::portable
