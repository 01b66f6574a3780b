// Lowers the delta rule and the delta net.
#include <algorithm>
#include <cmath>

#include "ops/cuda/gpu.h"
#include "ops/cuda/program/program.h"
#include "ops/cuda/tier.h"

namespace qn::cuda {
namespace {

bool covers(const DeltaHeads& heads, const Batch& batch,
            std::initializer_list<Tensor> wide_inputs) {
    return heads.key_dim == heads.value_dim && DeltaWidths::has(heads.key_dim) &&
           batch.n_seqs <= kMaxGridHeight &&
           std::all_of(wide_inputs.begin(), wide_inputs.end(), has_aligned_rows);
}

// `bind` fills in the addresses, once tensors have them.
Tensor add_kernel(Builder& builder, const DeltaHeads& heads, bool is_net, unsigned* counters,
                  const std::vector<Tensor>& sources, const std::function<void(DeltaArgs&)>& bind) {
    const Batch& batch = builder.batch();
    DeltaArgs shape{};
    shape.heads = heads, shape.n_seqs = batch.n_seqs, shape.n_tokens = batch.n_tokens,
    shape.is_net = is_net;
    const bool is_step =
        batch.n_tokens == 1 && int64_t(batch.n_seqs) * heads.n_key <= Counters::kCount;
    const auto describe = [=](Tensor y) {
        DeltaArgs args = shape;
        bind(args);
        args.y = row(y);
        return args;
    };
    const auto run = [=](const Call& call) {
        if (is_step) return delta_step(describe(call.out), counters, call.stream);
        delta_chunks(describe(call.out), call.workspace, call.stream);
    };
    return builder.kernel(GGML_TYPE_F32, {heads.value_width(), batch.size()}, sources, run,
                          is_step ? 0 : delta_chunks_workspace(shape),
                          [=](Tensor out, ProgramOp& op) { op.what = describe(out); });
}

}  // namespace

Tensor CudaTier::delta_rule(Builder& builder, const DeltaRule& op) {
    if (!covers(op.heads, builder.batch(), {op.q, op.k, op.v})) return nullptr;
    const auto bind = [op](DeltaArgs& args) {
        args.q = rows_of(op.q), args.k = rows_of(op.k), args.v = rows_of(op.v);
        args.g = rows_of(op.g), args.beta = rows_of(op.beta);
        args.scale = op.scale;
        args.state = row(op.state);
    };
    return add_kernel(builder, op.heads, false, counters_.data(), {op.q, op.k, op.v, op.g, op.beta},
                      bind);
}

Tensor CudaTier::delta_net(Builder& builder, const DeltaNet& op) {
    const int n_taps = int(op.weights.conv->ne[0]);
    if (n_taps > kMaxConvTaps || !covers(op.weights.heads, builder.batch(), {op.qkv, op.z}))
        return nullptr;
    const auto bind = [op, n_taps](DeltaArgs& args) {
        const DeltaWeights& w = op.weights;
        args.q = rows_of(op.qkv);
        args.k = args.q.from(w.heads.key_width());
        args.v = args.k.from(w.heads.key_width());
        args.beta = rows_of(op.gates);
        args.g = args.beta.from(w.heads.n_value);
        args.scale = 1 / std::sqrt(float(w.heads.key_dim));
        args.state = row(op.state.recurrent);
        args.net = {
            n_taps,         row(w.conv),        row(w.a),     row(w.dt), row(w.out_norm.weight),
            w.out_norm.eps, row(op.state.conv), rows_of(op.z)};
    };
    return add_kernel(builder, op.weights.heads, true, counters_.data(), {op.qkv, op.z, op.gates},
                      bind);
}

}  // namespace qn::cuda
