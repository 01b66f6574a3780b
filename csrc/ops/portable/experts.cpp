#include <cmath>

#include "ops/expert_scales.h"
#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"

namespace qn::portable {
namespace {

struct Choice {
    Tensor experts;  // int32 [n_used, tokens]
    Tensor weights;  // [1, n_used, tokens]
};

// CUDA, Vulkan and Metal run exactly this chain as one kernel. The clamp is part of the pattern and
// never bites: the chosen hold at least n_used / n_expert of the probability.
Choice choose(Builder& b, Tensor logits, int n_used) {
    ggml_context* ctx = b.ctx();
    const int64_t n_expert = logits->ne[0], n_tokens = logits->ne[1];
    Tensor all = ggml_soft_max(ctx, dense(b, logits));
    Tensor experts = ggml_argsort_top_k(ctx, all, n_used);
    Tensor chosen = ggml_get_rows(ctx, reshape(b, all, {1, n_expert, n_tokens}), experts);
    chosen = reshape(b, chosen, {n_used, n_tokens});
    Tensor total = ggml_clamp(ctx, ggml_sum_rows(ctx, chosen), 0x1p-14f, INFINITY);
    return {experts, b.emit(reshape(b, ggml_div(ctx, chosen, total), {1, n_used, n_tokens}))};
}

// Vulkan sizes the experts' tiles by the tokens, of which an expert sees few. So several tokens
// pose as one, with all their choices, until it takes the medium tile. Returns how many.
int64_t tokens_per_group(const Builder& b, const Experts& op) {
    constexpr int64_t kMediumTile = 64, kMaxVectors = 8;
    const int64_t n_tokens = op.x->ne[1], n_expert = op.routing.logits->ne[0];
    if (back_end(b) != DeviceKind::vulkan || 2 * n_tokens * op.n_used > kMediumTile * n_expert)
        return 1;
    for (int64_t size = ceil_div(n_tokens, kMediumTile); n_tokens / size > kMaxVectors; ++size) {
        if (n_tokens % size == 0) return size;
    }
    return 1;
}

// A group's choices go rank by rank, so that the products' broadcasting finds each one's token.
Choice in_groups(Builder& b, const Choice& choice, int64_t size) {
    if (size == 1) return choice;
    const int64_t n_used = choice.experts->ne[0], n_groups = choice.experts->ne[1] / size;
    const auto regroup = [&](Tensor x, size_t token_stride) {
        Tensor split =
            ggml_view_3d(b.ctx(), x, n_used, size, n_groups, token_stride, token_stride * size, 0);
        return ggml_cont(b.ctx(), ggml_transpose(b.ctx(), split));
    };
    Tensor experts = regroup(choice.experts, choice.experts->nb[1]);
    Tensor weights = regroup(choice.weights, choice.weights->nb[2]);
    return {b.emit(reshape(b, experts, {size * n_used, n_groups})),
            b.emit(reshape(b, weights, {1, size * n_used, n_groups}))};
}

Tensor project_chosen(Builder& b, Tensor weights, Tensor x, const Choice& choice) {
    ggml_context* ctx = b.ctx();
    Tensor y = ggml_mul_mat_id(ctx, weights, x, choice.experts);
    Tensor scales = expert_scales(b, weights, weights->ne[2]);
    if (!scales) return y;
    ggml_prec_set_acc(y, GGML_PREC_F32);
    scales = ggml_repeat_4d(ctx, scales, 1, weights->ne[2], choice.experts->ne[1], 1);
    return ggml_mul(ctx, y, ggml_get_rows(ctx, scales, choice.experts));
}

// [n_embd, size n_used, groups] to [n_embd size, groups]. With the views first, the additions are
// adjacent, and fuse.
Tensor sum_over_experts(Builder& b, Tensor terms, int64_t size) {
    const int64_t n_used = terms->ne[1] / size;
    std::vector<Tensor> views;
    for (int64_t i = 0; i < n_used; ++i) {
        views.push_back(b.emit(ggml_view_2d(b.ctx(), terms, terms->ne[0] * size, terms->ne[2],
                                            terms->nb[2], i * size * terms->nb[1])));
    }
    Tensor sum = views[0];
    for (int64_t i = 1; i < n_used; ++i) sum = ggml_add(b.ctx(), sum, views[i]);
    return b.emit(sum);
}

}  // namespace

Routing PortableTier::route(Builder& b, const Route& op) {
    Tensor h = shared_norm(b, op.x, op.norm);
    if (h->ne[1] == 1) {
        const auto both = norm_project(b, {op.x, op.norm, {op.router, op.shared_gate}});
        return {both[0], both[1]};
    }
    // With the tokens as the matrix, the gate's one row takes the kernel for vectors.
    Tensor shared_logit = b.emit(reshape(b, product(b, h, op.shared_gate), {1, h->ne[1]}));
    return {b.emit(product(b, op.router, h)), shared_logit};
}

Tensor PortableTier::experts(Builder& b, const Experts& op) {
    ggml_context* ctx = b.ctx();
    Tensor h = shared_norm(b, op.x, op.norm);
    Tensor shared = nullptr;
    if (op.shared) {
        shared =
            ggml_swiglu_split(ctx, project(b, op.shared->gate, h), project(b, op.shared->up, h));
        // It needs no choice, so Vulkan and Metal can run it beside the router. CUDA makes one
        // kernel of it and the routed experts if it follows them.
        if (back_end(b) == DeviceKind::vulkan || back_end(b) == DeviceKind::metal) b.emit(shared);
    }
    const int64_t group = tokens_per_group(b, op);
    const Choice choice = in_groups(b, choose(b, op.routing.logits, op.n_used), group);
    Tensor input = b.emit(reshape(b, h, {h->ne[0], group, h->ne[1] / group}));
    Tensor hidden = b.emit(ggml_swiglu_split(ctx, project_chosen(b, op.routed.gate, input, choice),
                                             project_chosen(b, op.routed.up, input, choice)));
    if (shared) b.emit(shared);

    b.phase("experts_down");
    Tensor residual = op.residual;
    if (op.shared) {
        // Gating before the product lets the product fuse with the residual's addition. The tie
        // keeps the sigmoid beside the gating, with which it fuses.
        Tensor logit = after(shared, axes(b, op.routing.shared_logit, {0, 1, 2, 3}));
        shared = ggml_mul(ctx, shared, ggml_sigmoid(ctx, logit));
        residual = project_add(b, {shared, op.shared->down, residual});
    }
    Tensor outputs = project_chosen(b, op.routed.down, hidden, choice);
    Tensor routed = sum_over_experts(b, b.emit(ggml_mul(ctx, outputs, choice.weights)), group);
    if (group > 1) routed = reshape(b, routed, {h->ne[0], h->ne[1]});
    return b.emit(ggml_add(ctx, dense(b, routed), residual));
}

}  // namespace qn::portable
