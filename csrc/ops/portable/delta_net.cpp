#include <cmath>

#include "ops/portable/delta_forms.h"
#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"

namespace qn::portable {
namespace {

constexpr int kTiledTransposeFrom = 32;  // tokens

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

// The state and x, joined in a window that all layers share: [history + tokens, channels, seqs].
// It advances the state.
Tensor conv_window(Builder& b, Tensor x, Tensor state) {
    ggml_context* ctx = b.ctx();
    const int64_t channels = x->ne[0], history = state->ne[1], n_seqs = state->ne[2];
    const int64_t n_tokens = x->ne[1] / n_seqs, length = history + n_tokens;
    const int64_t size = length * channels;
    Tensor window = b.once("conv window", [&] { return b.scratch(GGML_TYPE_F32, {size, n_seqs}); });

    // The copies can transpose on the way, but CUDA does that in tiles only for whole tensors.
    const bool turn_last = is_cuda_or_hip(back_end(b)) && n_tokens >= kTiledTransposeFrom;
    const auto turned = [&](Tensor t) { return turn_last ? t : ggml_transpose(ctx, t); };
    const auto times = [&](int64_t first, int64_t count) {
        return turn_last ? view(b, window, {channels, count, n_seqs},
                                {1, channels, size, size * n_seqs}, first * channels)
                         : view(b, window, {count, channels, n_seqs},
                                {1, length, size, size * n_seqs}, first);
    };
    Tensor inputs = view(b, x, {channels, n_tokens, n_seqs},
                         {1, row_stride(x), row_stride(x) * n_tokens, row_stride(x) * x->ne[1]});

    // The history goes first, as it can be copied while x is still being computed.
    Tensor filled = b.emit(ggml_cpy(ctx, turned(state), after(x, times(0, history))));
    filled = b.emit(ggml_cpy(ctx, turned(inputs), after(filled, times(history, n_tokens))));
    Tensor saved = b.emit(ggml_cpy(ctx, turned(after(filled, times(n_tokens, history))), state));
    Tensor whole = after(saved, times(0, length));
    return turn_last ? ggml_transpose(ctx, whole) : whole;
}

// silu(causal_conv(x)), advancing the state.
Tensor convolve(Builder& b, Tensor x, Tensor taps, Tensor state) {
    Tensor window = conv_window(b, x, state);
    Tensor y = ggml_ssm_conv(b.ctx(), dense(b, window), taps);
    if (!b.supports(y)) y = convolve_tap_by_tap(b, window, taps);
    return b.emit(reshape(b, ggml_silu(b.ctx(), y), {x->ne[0], x->ne[1]}));
}

// x / sqrt(sum(x^2) + eps) for each head. ggml_l2_norm has eps elsewhere. The factor is a norm's
// weight because every back end fuses that.
Tensor l2_norm(Builder& b, Tensor x, int dim, float eps) {
    Tensor factor =
        b.constant("L2 factor", {dim}, [dim](int64_t) { return 1 / std::sqrt(float(dim)); });
    Tensor unit = rms_norm(b, split_heads(b, x, dim, dim), {factor, eps / float(dim)});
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

    // Vulkan and Metal run neighbours together if they are independent, so the gates' two steps go
    // beside the conv and the L2 norm.
    Tensor mixed = convolve(b, op.qkv, w.conv, op.state.conv);
    Tensor beta = b.emit(ggml_sigmoid(ctx, b.slice(op.gates, 0, n_value)));
    Tensor alpha = b.emit(ggml_add(ctx, b.slice(op.gates, n_value, n_value), w.dt));
    // On Vulkan silu(z) and the norm's weight are one kernel, which can run here as well.
    Tensor gain = nullptr;
    if (back_end(b) == DeviceKind::vulkan) {
        Tensor z = split_heads(b, op.z, heads.value_dim, heads.value_dim);
        gain = b.emit(ggml_mul(ctx, ggml_silu(ctx, z), w.out_norm.weight));
    }
    Tensor qk = l2_norm(b, b.slice(mixed, 0, 2 * key_width), heads.key_dim, w.out_norm.eps);
    Tensor g = b.emit(ggml_mul(ctx, ggml_softplus(ctx, alpha), w.a));

    const DeltaRule rule{heads,
                         b.slice(qk, 0, key_width),
                         b.slice(qk, key_width, key_width),
                         b.slice(mixed, 2 * key_width, heads.value_width()),
                         g,
                         beta,
                         op.state.recurrent,
                         1 / std::sqrt(float(heads.key_dim))};
    Tensor y = apply_delta_rule(b, rule, kernels_);
    Norm norm = w.out_norm;
    if (gain) norm.weight = b.emit(reshape(b, gain, {y->ne[0], y->ne[1], y->ne[2], y->ne[3]}));
    y = reshape(b, rms_norm(b, y, norm), {op.z->ne[0], op.z->ne[1]});
    return b.emit(gain ? y : ggml_swiglu_split(ctx, op.z, y));
}

}  // namespace qn::portable
