#include "ops/portable/delta_forms.h"

#include <cmath>

#include "ops/portable/nodes.h"

namespace qn::portable {
namespace {

Tensor sequence_by_sequence(Builder& b, const DeltaRule& op, qn_kernels kernels) {
    const auto part = [&](int seq) {
        Tensor all = op.state;
        Tensor state = ggml_view_3d(b.ctx(), all, all->ne[0], all->ne[1], all->ne[2], all->nb[1],
                                    all->nb[2], seq * all->nb[3]);
        return some_rows(b, op, seq * op.n_tokens(), op.n_tokens(), state);
    };
    return apply_in_turn(b, op.n_seqs(), op.q->ne[1], part, kernels);
}

}  // namespace

DeltaRule some_rows(Builder& b, DeltaRule op, int64_t first, int64_t count, Tensor state) {
    for (Tensor* x : {&op.q, &op.k, &op.v, &op.g, &op.beta}) *x = rows_of(b, *x, first, count);
    op.state = state;
    return op;
}

Tensor apply_in_turn(Builder& b, int n_parts, int64_t n_rows,
                     const std::function<DeltaRule(int)>& part, qn_kernels kernels) {
    const DeltaRule first = part(0);
    if (n_parts == 1) return apply_delta_rule(b, first, kernels);
    const DeltaHeads& heads = first.heads;
    JoinedRows results(b, "delta rule", {heads.value_width(), n_rows}, first.v);
    for (int i = 0; i < n_parts; ++i) {
        const DeltaRule op = i == 0 ? first : part(i);
        // The chunked form's parts share their scratch.
        if (i > 0) after(results.last_write(), op.v);
        results.append(apply_delta_rule(b, op, kernels));
    }
    return reshape(b, results.result(), {heads.value_dim, heads.n_value, 1, n_rows});
}

Tensor apply_delta_rule(Builder& b, const DeltaRule& op, qn_kernels kernels) {
    const int n_seqs = op.n_seqs(), n_tokens = op.n_tokens();
    if (n_seqs > 1 && n_tokens > 1) return sequence_by_sequence(b, op, kernels);

    // It beats the chunked form on the CPU as well as on GPUs.
    if (kernels != QN_KERNELS_CHUNKED) {
        if (Tensor y = fused_form(b, op)) return y;
    }
    if (n_seqs > 1) return sequence_by_sequence(b, op, kernels);
    return n_tokens == 1 ? recurrent_form(b, op) : chunked_form(b, op);
}

// The op pairs value head j with key head j mod n_key. For the other pairing, each key head and its
// group of value heads pose as a sequence.
Tensor fused_form(Builder& b, const DeltaRule& op) {
    ggml_context* ctx = b.ctx();
    const DeltaHeads& heads = op.heads;
    if (heads.key_dim != heads.value_dim) return nullptr;
    const int64_t dim = heads.key_dim, n_rows = op.q->ne[1];
    const int64_t n_parts = heads.tiled || heads.group() == 1 ? 1 : heads.n_key;
    const int64_t n_seqs = op.n_seqs(), n_tokens = op.n_tokens();
    const int64_t n_value = heads.n_value / n_parts;

    // [width, rows] as [n, heads of a part, tokens, parts of all sequences]
    const auto posed = [&](Tensor x, int64_t n) {
        if (n_seqs > 1 && n_parts > 1) x = dense(b, x);
        const int64_t part = x->ne[0] / n_parts;
        const int64_t token_stride = n_tokens > 1 ? row_stride(x) : part;
        const int64_t part_stride = n_parts > 1 ? part : row_stride(x) * n_tokens;
        return view(b, x, {n, part / n, n_tokens, n_parts * n_seqs},
                    {1, n, token_stride, part_stride});
    };
    Tensor state = reshape(b, op.state, {dim, dim, n_value, n_parts * n_seqs});
    // CUDA wants the same strides for both.
    Tensor q = posed(op.q, dim), k = posed(op.k, dim);
    if (!is_aligned(b.device(), q) || !is_aligned(b.device(), k)) {
        q = ggml_cont(ctx, q);
        k = ggml_cont(ctx, k);
    }
    Tensor both =
        ggml_gated_delta_net(ctx, q, k, aligned(b, posed(op.v, dim)), dense(b, posed(op.g, 1)),
                             dense(b, posed(op.beta, 1)), state, 1);
    if (!b.supports(both)) return nullptr;

    // The outputs, then the new state. In these shapes CUDA writes the state straight to its place.
    const int64_t part = dim * n_value, n_outputs = heads.value_width() * n_rows;
    const Shape shape{dim * part, n_parts * n_seqs},
        strides{1, dim * part, ggml_nelements(state), ggml_nelements(state)};
    Tensor y = view(b, both, {dim, n_value, n_parts, n_rows},
                    {1, dim, part * n_tokens, n_tokens > 1 ? part : part * n_parts});
    y = store_state(b, op, view(b, both, shape, strides, n_outputs),
                    view(b, op.state, shape, strides), y);
    const float own_scale = 1 / std::sqrt(float(dim));
    return op.scale == own_scale ? y : ggml_scale(ctx, dense(b, y), op.scale / own_scale);
}

Tensor recurrent_form(Builder& b, const DeltaRule& op) {
    ggml_context* ctx = b.ctx();
    const DeltaHeads& heads = op.heads;
    const int dk = heads.key_dim, group = heads.group(), n_key = heads.n_key;
    const auto by_value_head = [&](Tensor x) {
        return reshape(b, group_rows(b, x, heads), {1, x->ne[0] / heads.n_value, group, n_key});
    };
    Tensor q = reshape(b, op.q, {dk, 1, 1, n_key}), k = reshape(b, op.k, {dk, 1, 1, n_key});
    Tensor stored = group_state(b, op.state, heads);
    const auto recall = [&](Tensor state, Tensor key) {
        return ggml_sum_rows(ctx, ggml_mul(ctx, state, key));
    };

    Tensor state = ggml_mul(ctx, dense(b, stored), ggml_exp(ctx, by_value_head(op.g)));
    Tensor change =
        ggml_mul(ctx, ggml_sub(ctx, by_value_head(op.v), recall(state, k)), by_value_head(op.beta));
    state = ggml_add(ctx, state, product(b, reshape(b, k, {1, dk, 1, n_key}), change));
    Tensor y =
        reshape(b, ggml_scale(ctx, recall(state, q), op.scale), {heads.value_dim, group, n_key});
    return store_state(b, op, state, stored, ungroup_rows(b, y, heads));
}

Tensor group_rows(Builder& b, Tensor x, const DeltaHeads& heads) {
    const int64_t dim = x->ne[0] / heads.n_value;
    return view(b, x, {dim, heads.group(), heads.n_key, x->ne[1]},
                {1, dim * heads.value_head(0, 1), dim * heads.value_head(1, 0), row_stride(x)});
}

Tensor group_state(Builder& b, Tensor state, const DeltaHeads& heads) {
    const int64_t size = heads.key_dim * heads.value_dim;
    return view(b, state, {heads.key_dim, heads.value_dim, heads.group(), heads.n_key},
                {1, heads.key_dim, size * heads.value_head(0, 1), size * heads.value_head(1, 0)});
}

Tensor ungroup_rows(Builder& b, Tensor x, const DeltaHeads& heads) {
    return heads.tiled ? axes(b, x, {0, 2, 1, 3}) : x;
}

Tensor store_state(Builder& b, const DeltaRule& op, Tensor from, Tensor to, Tensor result) {
    if (op.leaves_state) return result;
    Tensor stored = b.emit(ggml_cpy(b.ctx(), from, to));
    return after(stored, axes(b, result, {0, 1, 2, 3}));
}

}  // namespace qn::portable
