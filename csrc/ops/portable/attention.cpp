#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"
#include "ops/rope_angles.h"
#include "ops/span_tables.h"

namespace qn::portable {
namespace {

Tensor rope(Builder& b, Tensor x, const AttentionHeads& heads) {
    const RopeScaling& scaling = heads.rope_scaling;
    return ggml_rope_ext(b.ctx(), x, positions(b), nullptr, heads.rope_dim, GGML_ROPE_TYPE_NEOX,
                         scaling.original_context, heads.rope_base, 1 / scaling.factor,
                         scaling.yarn ? 1 : 0, scaling.attention_factor, kYarnFastTurns,
                         kYarnSlowTurns);
}

// A span's extent of keys or of values: [dim n_kv, capacity].
Tensor extent(Builder& b, const Span& span, const KvCache& cache, const KvRows& rows) {
    const int64_t width =
        rows.row_bytes / int64_t(ggml_type_size(rows.type)) * ggml_blck_size(rows.type);
    const DeviceBytes& page = span.sequence->page(cache.group, 0);
    const int64_t capacity = int64_t(page.size) / (cache.k.row_bytes + cache.v.row_bytes);
    // One tensor for the write and the read, as back ends order nodes by the tensors they share.
    return b.once(join("extent ", span.first_row, ' ', cache.group, ' ', rows.bytes_before), [&] {
        return tensor_at(b.ctx(), page, rows.offset(capacity), rows.type, {width, capacity});
    });
}

// Writes each span's rows of x to their positions, and returns the last write.
Tensor store(Builder& b, const KvCache& cache, const KvRows& rows, Tensor x) {
    Tensor written = nullptr;
    const std::vector<Span>& spans = b.bind_spans();
    for (size_t i = 0; i < spans.size(); ++i) {
        Tensor indices = b.once(join("cache rows ", i), [&] {
            return b.input(GGML_TYPE_I64, {spans[i].n_tokens}, [&spans, i](void* data) {
                std::iota(static_cast<int64_t*>(data),
                          static_cast<int64_t*>(data) + spans[i].n_tokens, spans[i].position);
            });
        });
        Tensor part = rows_of(b, x, spans[i].first_row, spans[i].n_tokens);
        Tensor target = extent(b, spans[i], cache, rows);
        written = b.emit(ggml_set_rows(b.ctx(), target, aligned(b, part), indices));
    }
    return written;
}

// F16 [n_kv, tokens]: zero up to each token's position, then minus infinity.
Tensor causal_mask(Builder& b, size_t index) {
    const std::vector<Span>& spans = b.bind_spans();
    return b.once(join("causal mask ", index), [&] {
        const Shape shape{spans[index].n_kv(), spans[index].n_tokens};
        return b.input(GGML_TYPE_F16, shape, [&spans, index](void* data) {
            const Span& span = spans[index];
            const ggml_fp16_t hidden = ggml_fp32_to_fp16(-INFINITY);
            auto* row = static_cast<ggml_fp16_t*>(data);
            for (int i = 0; i < span.n_tokens; ++i, row += span.n_kv())
                std::fill(std::fill_n(row, span.position + i + 1, 0), row + span.n_kv(), hidden);
        });
    });
}

// [dim, n_kv, kv heads]
Tensor cached_heads(Builder& b, const Span& span, const Attention& op, const KvRows& rows) {
    Tensor all = extent(b, span, op.cache, rows);
    Tensor heads = ggml_view_3d(b.ctx(), all, op.heads.dim, op.heads.n_kv, span.n_kv(),
                                ggml_row_size(all->type, op.heads.dim), all->nb[1], 0);
    return axes(b, heads, {0, 2, 1, 3});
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

// [dim, n_query, the span's tokens]
Tensor attend(Builder& b, const Attention& op, size_t index) {
    const Span& span = b.bind_spans()[index];
    const AttentionHeads& heads = op.heads;
    const float scale = 1 / std::sqrt(float(heads.dim));
    Tensor q = rows_of(b, op.q, span.first_row, span.n_tokens);
    q = axes(b, reshape(b, q, {heads.dim, heads.n_query, span.n_tokens}), {0, 2, 1, 3});
    Tensor k = cached_heads(b, span, op, op.cache.k), v = cached_heads(b, span, op, op.cache.v);
    Tensor mask = causal_mask(b, index);

    Tensor y = ggml_flash_attn_ext(b.ctx(), q, k, v, mask, scale, 0, 0);
    ggml_prec_set_acc(y, GGML_PREC_F32);
    if (back_end(b) == DeviceKind::rpc) note_cache_size(y);
    return b.supports(y) ? y : attend_in_steps(b, q, k, v, mask, scale);
}

}  // namespace

Tensor PortableTier::qk_norm_rope(Builder& b, const QkNormRope& op) {
    const AttentionWeights& w = op.weights;
    const int dim = w.heads.dim;
    const int64_t n_tokens = op.k->ne[1];
    Tensor q = nullptr;
    if (op.q_gate)
        q = b.emit(
            rope(b, rms_norm(b, split_heads(b, op.q_gate, dim, 2 * dim), w.q_norm), w.heads));
    store(b, op.cache, op.cache.v, op.v);
    Tensor k = rope(b, rms_norm(b, split_heads(b, op.k, dim, dim), w.k_norm), w.heads);
    // A view, where a reshape would do, is what fuses with the norm, RoPE and the write.
    Tensor stored = store(b, op.cache, op.cache.k,
                          ggml_view_2d(b.ctx(), k, op.k->ne[0], n_tokens, k->nb[2], 0));
    return q ? b.emit(reshape(b, q, {dim * w.heads.n_query, n_tokens})) : stored;
}

Tensor PortableTier::attention(Builder& b, const Attention& op) {
    ggml_context* ctx = b.ctx();
    const AttentionHeads& heads = op.heads;
    JoinedRows attended(b, "attention", {op.q->ne[0], op.q->ne[1]}, op.q);
    for (size_t i = 0; i < b.bind_spans().size(); ++i) attended.append(attend(b, op, i));
    Tensor y = b.emit(reshape(b, attended.result(), {heads.dim, heads.n_query * op.q->ne[1]}));

    // The gates are every second row of `dim`, provided that the tokens' rows are adjacent.
    Tensor gates = ggml_view_2d(ctx, dense(b, op.q_gate), heads.dim, y->ne[1],
                                2 * heads.dim * sizeof(float), heads.dim * sizeof(float));
    // Moved ahead of the attention, the sigmoid would no longer fuse with the product.
    Tensor opened = ggml_sigmoid(ctx, after(y, gates));
    if (!b.supports(opened)) opened = ggml_sigmoid(ctx, dense(b, gates));
    return b.emit(reshape(b, ggml_mul(ctx, opened, y), {op.q->ne[0], op.q->ne[1]}));
}

}  // namespace qn::portable
