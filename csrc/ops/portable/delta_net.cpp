#include <cmath>

#include "ops/portable/delta_forms.h"
#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"

namespace qn::portable {
namespace {

// For kernel sizes and channel counts that the device has no conv for.
Tensor convolve_tap_by_tap(Builder& b, Tensor window, Tensor taps) {
    ggml_context* ctx = b.ctx();
    const int64_t n_taps = taps->ne[0], channels = taps->ne[1], length = window->ne[0];
    Tensor inputs = dense(b, ggml_transpose(ctx, window)),
           weights = dense(b, ggml_transpose(ctx, taps));
    Tensor sum = nullptr;
    for (int64_t i = 0; i < n_taps; ++i) {
        Tensor shifted =
            view(b, inputs, {channels, length - n_taps + 1, window->ne[2]},
                 {1, channels, channels * length, ggml_nelements(window)}, i * channels);
        Tensor term =
            ggml_mul(ctx, shifted, ggml_view_1d(ctx, weights, channels, i * weights->nb[1]));
        sum = sum ? ggml_add(ctx, sum, term) : term;
    }
    return sum;
}

// silu(causal_conv(x)), advancing the state. The state and x meet in one window that all layers
// share.
Tensor convolve(Builder& b, Tensor x, Tensor taps, Tensor state) {
    ggml_context* ctx = b.ctx();
    const int64_t channels = x->ne[0], history = state->ne[1], n_seqs = state->ne[2];
    const int64_t n_tokens = x->ne[1] / n_seqs, length = history + n_tokens;
    Tensor window =
        b.once("conv window", [&] { return b.scratch(GGML_TYPE_F32, {length, channels, n_seqs}); });
    const auto times = [&](int64_t first, int64_t count) {
        return view(b, window, {count, channels, n_seqs},
                    {1, length, length * channels, ggml_nelements(window)}, first);
    };
    Tensor inputs = view(b, x, {channels, n_tokens, n_seqs},
                         {1, row_stride(x), row_stride(x) * n_tokens, row_stride(x) * x->ne[1]});

    Tensor filled = b.emit(ggml_cpy(ctx, ggml_transpose(ctx, inputs), times(history, n_tokens)));
    filled = b.emit(ggml_cpy(ctx, ggml_transpose(ctx, state), after(filled, times(0, history))));
    Tensor saved =
        b.emit(ggml_cpy(ctx, ggml_transpose(ctx, after(filled, times(n_tokens, history))), state));

    Tensor whole = after(saved, times(0, length));
    Tensor y = ggml_ssm_conv(ctx, whole, taps);
    if (!b.supports(y)) y = convolve_tap_by_tap(b, whole, taps);
    return b.emit(reshape(b, ggml_silu(ctx, y), {channels, x->ne[1]}));
}

// x / sqrt(sum(x^2) + eps) for each head. ggml_l2_norm has eps elsewhere.
Tensor l2_norm(Builder& b, Tensor x, int dim, float eps) {
    Tensor unit = ggml_rms_norm(b.ctx(), split_heads(b, x, dim, dim), eps / float(dim));
    unit = ggml_scale(b.ctx(), unit, 1 / std::sqrt(float(dim)));
    return b.emit(reshape(b, unit, {x->ne[0], x->ne[1]}));
}

}  // namespace

Tensor PortableTier::delta_rule(Builder& b, const DeltaRule& op) {
    return b.emit(reshape(b, apply_delta_rule(b, op, kernels_), {op.v->ne[0], op.v->ne[1]}));
}

Tensor PortableTier::delta_net(Builder& b, const DeltaNet& op) {
    ggml_context* ctx = b.ctx();
    const DeltaWeights& w = op.weights;
    const DeltaHeads& heads = w.heads;
    const int key_width = heads.key_width(), n_value = heads.n_value;

    Tensor mixed = convolve(b, op.qkv, w.conv, op.state.conv);
    Tensor qk = l2_norm(b, b.slice(mixed, 0, 2 * key_width), heads.key_dim, w.out_norm.eps);
    Tensor beta = b.emit(ggml_sigmoid(ctx, dense(b, b.slice(op.gates, 0, n_value))));
    Tensor alpha = ggml_add(ctx, dense(b, b.slice(op.gates, n_value, n_value)), w.dt);
    Tensor g = b.emit(ggml_mul(ctx, ggml_softplus(ctx, alpha), w.a));

    const DeltaRule rule{heads,
                         b.slice(qk, 0, key_width),
                         b.slice(qk, key_width, key_width),
                         b.slice(mixed, 2 * key_width, heads.value_width()),
                         g,
                         beta,
                         op.state.recurrent,
                         1 / std::sqrt(float(heads.key_dim))};
    Tensor y = rms_norm(b, apply_delta_rule(b, rule, kernels_), w.out_norm);
    return b.emit(ggml_swiglu_split(ctx, op.z, reshape(b, y, {op.z->ne[0], op.z->ne[1]})));
}

}  // namespace qn::portable
