// Lowers the delta rule, the delta net and its commit.
#include <algorithm>
#include <cmath>

#include "ops/cuda/gpu.h"
#include "ops/cuda/program/program.h"
#include "ops/cuda/tier.h"
#include "ops/span_tables.h"

namespace qn::cuda {
namespace {

bool covers(const DeltaHeads& heads, std::initializer_list<Tensor> wide_inputs) {
    return heads.key_dim == heads.value_dim && DeltaWidths::has(heads.key_dim) &&
           std::all_of(wide_inputs.begin(), wide_inputs.end(), has_aligned_rows);
}

bool has_counters(const DeltaHeads& heads, int n_seqs) {
    return int64_t(n_seqs) * heads.n_key <= Counters::kCount;
}

// A set of short spans finds its states through the table.
DeltaArgs net_args(const DeltaNet& op, const SpanSet& set, Tensor table, Tensor y) {
    const DeltaWeights& w = op.weights;
    const auto rows = [&](Tensor x) { return rows_of(x).from_row(set.first_row); };
    DeltaArgs args{};
    args.heads = w.heads, args.n_seqs = set.n_spans, args.n_tokens = set.is_short ? 1 : set.n_rows;
    args.q = rows(op.qkv);
    args.k = args.q.from(w.heads.key_width());
    args.v = args.k.from(w.heads.key_width());
    args.beta = rows(op.gates);
    args.g = args.beta.from(w.heads.n_value);
    args.scale = 1 / std::sqrt(float(w.heads.key_dim));
    args.y = y ? row(y, set.first_row) : nullptr;
    args.is_net = true;
    args.net = {op.state.layout.n_taps, row(w.conv),    row(w.a), row(w.dt),
                row(w.out_norm.weight), w.out_norm.eps, nullptr,  rows(op.z)};
    args.spans = set.is_short ? row<DeltaSpan>(table) : nullptr;
    args.set_layer(op.state);
    return args;
}

}  // namespace

Tensor CudaTier::delta_rule(Builder& builder, const DeltaRule& op) {
    if (!covers(op.heads, {op.q, op.k, op.v}) || op.n_seqs() > kMaxGridHeight) return nullptr;
    const auto describe = [op](Tensor y) {
        return DeltaArgs{op.heads,
                         op.n_seqs(),
                         op.n_tokens(),
                         rows_of(op.q),
                         rows_of(op.k),
                         rows_of(op.v),
                         rows_of(op.g),
                         rows_of(op.beta),
                         op.scale,
                         row(op.state),
                         y ? row(y) : nullptr,
                         false,
                         {}};
    };
    const bool is_step = op.n_tokens() == 1 && has_counters(op.heads, op.n_seqs());
    const auto run = [=, counters = counters_.data()](const Call& call) {
        if (is_step) return delta_step(describe(call.out), counters, call.stream);
        delta_chunks(describe(call.out), call.workspace, call.stream);
    };
    return builder.kernel(GGML_TYPE_F32, {op.v->ne[0], op.v->ne[1]},
                          {op.q, op.k, op.v, op.g, op.beta}, run,
                          is_step ? 0 : delta_chunks_workspace(describe(nullptr)));
}

Tensor CudaTier::delta_net(Builder& builder, const DeltaNet& op) {
    const DeltaHeads& heads = op.weights.heads;
    const std::vector<SpanSet> sets = builder.step().sets();
    if (op.state.layout.n_taps > kMaxConvTaps || !covers(heads, {op.qkv, op.z}) ||
        !has_counters(heads, sets.front().n_spans) ||
        op.state.state() + op.state.layout.state_size() > INT32_MAX)
        return nullptr;
    const Tensor table = delta_spans(builder, op.state.group);

    // A prompt's graph runs once, so its addresses may as well be constants.
    std::vector<float*> states(sets.size());
    size_t workspace = 0;
    for (size_t i = sets.front().is_short; i < sets.size(); ++i) {
        const Sequence& sequence = *builder.bind_spans()[sets[i].first_span].sequence;
        states[i] = reinterpret_cast<float*>(sequence.state(op.state.group).data);
        workspace =
            std::max(workspace, delta_chunks_workspace(net_args(op, sets[i], table, nullptr)));
    }

    const auto run = [=, counters = counters_.data()](const Call& call) {
        for (size_t i = 0; i < sets.size(); ++i) {
            DeltaArgs args = net_args(op, sets[i], table, call.out);
            if (sets[i].is_plain) {
                delta_step(args, counters, call.stream);
            } else if (sets[i].is_short) {
                delta_short_spans(args, counters, call.stream);
            } else {
                args.net.conv_state = states[i] + args.conv_at,
                args.state = states[i] + args.recurrent_at;
                delta_chunks(args, call.workspace, call.stream);
            }
        }
    };
    Describe describe;
    if (const SpanSet set = sets.back(); set.is_short) {
        describe = [=](Tensor y) {
            return ProgramOp{ShortSpans{net_args(op, set, table, y), set.n_rows, set.is_plain}};
        };
    }
    return builder.kernel(GGML_TYPE_F32, {op.z->ne[0], op.z->ne[1]},
                          {op.qkv, op.z, op.gates, table}, run, workspace, describe);
}

Tensor CudaTier::commit(Builder& builder, const Commit& op) {
    if (!covers(op.layout.heads, {})) return nullptr;
    const Tensor table = delta_spans(builder, op.group);
    return builder.kernel(GGML_TYPE_F32, {}, {table}, [=](const Call& call) {
        delta_commit(op.layout, op.n_layers, row<DeltaSpan>(table), int(table->ne[1]), call.stream);
    });
}

}  // namespace qn::cuda
