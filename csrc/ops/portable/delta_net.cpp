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

// One layer's arrays in a span's memory.
class SpanArrays {
public:
    SpanArrays(Builder& b, const Span& span, const DeltaState& layer)
        : b_(b), span_(span), layer_(layer), layout_(layer_.layout), heads_(layout_.heads) {}

    Tensor conv() const { return in_state(0, {heads_.channels(), layout_.n_taps - 1}); }
    Tensor recurrent() const {
        return in_state(layout_.recurrent(), {heads_.key_dim, heads_.value_dim, heads_.n_value});
    }

    Tensor recorded_inputs(int first, int count) const {
        return in_record(0, heads_.channels(), first + count, first);
    }
    DeltaRule recorded_rule() const {
        const auto rows = [&](int64_t offset, int width) {
            return in_record(offset, width, span_.n_tokens, 0);
        };
        Tensor k = rows(layout_.keys(), heads_.key_width());
        return {heads_,
                k,
                k,
                rows(layout_.values(), heads_.value_width()),
                rows(layout_.gs(), heads_.n_value),
                rows(layout_.betas(), heads_.n_value),
                recurrent(),
                1 / std::sqrt(float(heads_.key_dim))};
    }

private:
    Tensor in_state(int64_t offset, Shape shape) const {
        return tensor_at(b_.ctx(), span_.sequence->state(layer_.group),
                         (layer_.state() + offset) * sizeof(float), GGML_TYPE_F32, shape);
    }
    Tensor in_record(int64_t offset, int width, int end, int first) const {
        Tensor all =
            tensor_at(b_.ctx(), span_.sequence->record(layer_.group),
                      (layer_.record() + offset) * sizeof(float), GGML_TYPE_F32, {width, end});
        return rows_of(b_, all, first, end - first);
    }

    Builder& b_;
    const Span& span_;
    const DeltaState layer_;
    const DeltaLayout& layout_;
    const DeltaHeads& heads_;
};

// The states and rows of equally long spans, joined in a window that all layers share:
// [history + tokens, channels, spans]. It advances the states, or fills the records.
Tensor conv_window(Builder& b, Tensor x, const Span* spans, int n_spans, const DeltaState& layer) {
    ggml_context* ctx = b.ctx();
    const int channels = int(x->ne[0]), history = layer.layout.n_taps - 1;
    const int n_tokens = spans->n_tokens, length = history + n_tokens;
    const int64_t size = int64_t(length) * channels;
    Tensor window = b.once(join("conv window ", spans->first_row),
                           [&] { return b.scratch(GGML_TYPE_F32, {size, n_spans}); });

    // The copies can transpose on the way, but CUDA does that in tiles only for whole tensors.
    const bool turn_last = is_cuda_or_hip(back_end(b)) && n_tokens >= kTiledTransposeFrom;
    const auto turned = [&](Tensor t) { return turn_last ? t : ggml_transpose(ctx, t); };
    const auto times = [&](int first, int count, int span, int n) {
        return turn_last ? view(b, window, {channels, count, n}, {1, channels, size, size * n},
                                span * size + first * channels)
                         : view(b, window, {count, channels, n}, {1, length, size, size * n},
                                span * size + first);
    };
    const int64_t stride = row_stride(x);
    Tensor inputs = view(b, x, {channels, n_tokens, n_spans},
                         {1, stride, stride * n_tokens, stride * n_tokens * n_spans},
                         spans->first_row * stride);

    // The history goes first, as it can be copied while x is still being computed.
    std::vector<Tensor> states;
    Tensor last = x;
    for (int i = 0; i < n_spans; ++i) {
        states.push_back(SpanArrays(b, spans[i], layer).conv());
        last = b.emit(ggml_cpy(ctx, turned(states[i]), after(last, times(0, history, i, 1))));
    }
    last = b.emit(ggml_cpy(ctx, turned(inputs), after(last, times(history, n_tokens, 0, n_spans))));
    for (int i = 0; i < n_spans; ++i) {
        const int first = spans[i].is_tentative ? 0 : n_tokens;
        Tensor target = spans[i].is_tentative
                            ? SpanArrays(b, spans[i], layer).recorded_inputs(0, length)
                            : states[i];
        last =
            b.emit(ggml_cpy(ctx, turned(after(last, times(first, length - first, i, 1))), target));
    }
    Tensor whole = after(last, times(0, length, 0, n_spans));
    return turn_last ? ggml_transpose(ctx, whole) : whole;
}

// silu(causal_conv(x))
Tensor convolve(Builder& b, Tensor x, Tensor taps, const DeltaState& layer) {
    const std::vector<Span>& spans = b.bind_spans();
    JoinedRows mixed(b, "conv", {x->ne[0], x->ne[1]}, x);
    for (size_t first = 0, end = 0; first < spans.size(); first = end) {
        while (end < spans.size() && spans[end].n_tokens == spans[first].n_tokens) ++end;
        Tensor window = conv_window(b, x, &spans[first], int(end - first), layer);
        Tensor y = ggml_ssm_conv(b.ctx(), dense(b, window), taps);
        if (!b.supports(y)) y = convolve_tap_by_tap(b, window, taps);
        mixed.append(ggml_silu(b.ctx(), y));
    }
    return b.emit(reshape(b, mixed.result(), {x->ne[0], x->ne[1]}));
}

// The rule on a span's rows of `all`. A tentative span's operands go into its record.
DeltaRule span_rule(Builder& b, const DeltaRule& all, const Span& span, const DeltaState& layer) {
    const SpanArrays arrays(b, span, layer);
    DeltaRule rule = some_rows(b, all, span.first_row, span.n_tokens, arrays.recurrent());
    if (!span.is_tentative) return rule;
    rule.leaves_state = true;
    const DeltaRule source = some_rows(b, all, span.first_row, span.n_tokens, nullptr);
    const DeltaRule record = arrays.recorded_rule();
    for (Tensor DeltaRule::* x : {&DeltaRule::k, &DeltaRule::v, &DeltaRule::g, &DeltaRule::beta})
        b.emit(ggml_cpy(b.ctx(), source.*x, record.*x));
    return rule;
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
    Tensor mixed = convolve(b, op.qkv, w.conv, op.state);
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
                         nullptr,
                         1 / std::sqrt(float(heads.key_dim))};
    const std::vector<Span>& spans = b.bind_spans();
    const auto part = [&](int i) { return span_rule(b, rule, spans[i], op.state); };
    Tensor y = apply_in_turn(b, int(spans.size()), op.z->ne[1], part, kernels_);
    Norm norm = w.out_norm;
    if (gain) norm.weight = b.emit(reshape(b, gain, {y->ne[0], y->ne[1], y->ne[2], y->ne[3]}));
    y = reshape(b, rms_norm(b, y, norm), {op.z->ne[0], op.z->ne[1]});
    return b.emit(gain ? y : ggml_swiglu_split(ctx, op.z, y));
}

Tensor PortableTier::commit(Builder& b, const Commit& op) {
    Tensor last = nullptr;
    for (int index = 0; index < op.n_layers; ++index) {
        for (const Span& span : b.bind_spans()) {
            const SpanArrays arrays(b, span, {op.layout, op.group, index});
            apply_delta_rule(b, arrays.recorded_rule(), kernels_);
            Tensor history = arrays.recorded_inputs(span.n_tokens, op.layout.n_taps - 1);
            last = b.emit(ggml_cpy(b.ctx(), history, arrays.conv()));
        }
    }
    return last;
}

}  // namespace qn::portable
