// The delta net's nodes.
#include <algorithm>
#include <memory>

#include "ops/cpu/delta/kernels.h"
#include "ops/cpu/tier.h"
#include "ops/span_tables.h"

namespace qn::cpu {

Tensor CpuTier::delta_net(Builder& builder, const DeltaNet& op) {
    const DeltaKernel<DeltaNetArgs> kernel = delta_net_kernel(isa_);
    const DeltaHeads heads = op.weights.heads;
    const int n_spans = int(builder.step().spans.size());
    const Tensor spans = delta_spans(builder, op.state.group);
    const auto finished = std::make_shared<std::vector<std::atomic<int>>>(n_spans * heads.n_key);

    DeltaNetArgs sizes{};
    sizes.layout = op.state.layout;
    size_t scratch = 0;
    for (const int n_tokens : {kShortSpan, kShortSpan + 1}) {
        sizes.n_tokens = n_tokens;
        scratch = std::max(scratch, kernel.scratch_bytes(sizes));
    }

    const auto bind = [=](int index, Tensor out) {
        const DeltaSpan& span = row<DeltaSpan>(spans)[index];
        const DeltaWeights& w = op.weights;
        return DeltaNetArgs{op.state.layout,
                            span.n_tokens,
                            w.out_norm.eps,
                            row(op.qkv, span.first_row),
                            row(op.z, span.first_row),
                            row(op.gates, span.first_row),
                            row_stride(op.qkv),
                            row_stride(op.z),
                            row_stride(op.gates),
                            row(w.conv),
                            row(w.a),
                            row(w.dt),
                            row(w.out_norm.weight),
                            span.states + op.state.state(),
                            span.records ? span.records + op.state.record() : nullptr,
                            row(out, span.first_row),
                            finished->data() + index * heads.n_key};
    };
    const auto run = [=](const Call& call) {
        const DeltaTasks tasks(heads, n_spans, call.n_threads);
        tasks_.share(tasks.size(), call.thread, call.n_threads, [&](int i) {
            // The longest spans go first.
            kernel.run(bind(n_spans - 1 - tasks[i].seq, call.out), tasks[i],
                       static_cast<char*>(call.workspace) + call.thread * scratch);
        });
    };
    return builder.kernel(GGML_TYPE_F32, {heads.value_width(), op.z->ne[1]},
                          {op.qkv, op.z, op.gates, spans}, run, scratch * builder.n_threads());
}

Tensor CpuTier::commit(Builder& builder, const Commit& op) {
    const Tensor spans = delta_spans(builder, op.group);
    const auto run = [=, kernel = commit_kernel(isa_)](const Call& call) {
        const int n_heads = op.layout.heads.n_value,
                  n_tasks = int(spans->ne[1]) * op.n_layers * n_heads;
        tasks_.share(n_tasks, call.thread, call.n_threads, [&](int i) {
            const DeltaSpan& span = row<DeltaSpan>(spans)[i / n_heads / op.n_layers];
            const DeltaState layer{op.layout, op.group, i / n_heads % op.n_layers};
            kernel.run(op.layout, span.states + layer.state(), span.records + layer.record(),
                       span.n_tokens, i % n_heads);
        });
    };
    return builder.kernel(GGML_TYPE_F32, {}, {spans}, run);
}

Tensor CpuTier::delta_rule(Builder& builder, const DeltaRule& op) {
    DeltaRuleArgs sizes{};
    sizes.heads = op.heads;
    sizes.n_tokens = op.n_tokens();
    sizes.scale = op.scale;
    sizes.state_transposed = true;
    const DeltaKernel<DeltaRuleArgs> kernel = delta_rule_kernel(isa_);
    const size_t scratch = kernel.scratch_bytes(sizes);

    const auto run = [=](const Call& call) {
        DeltaRuleArgs args = sizes;
        const auto array = [&](Tensor t, int width) {
            return HeadArray{t->data, false, args.n_tokens * row_stride(t), row_stride(t), width};
        };
        const int key_dim = op.heads.key_dim, value_dim = op.heads.value_dim;
        args.in = {array(op.q, key_dim), array(op.k, key_dim), array(op.v, value_dim),
                   array(op.g, 1), array(op.beta, 1)};
        args.out = array(call.out, value_dim);
        args.initial_state = args.final_state = row(op.state);
        const DeltaTasks tasks(op.heads, op.n_seqs(), call.n_threads);
        tasks_.share(tasks.size(), call.thread, call.n_threads, [&](int i) {
            kernel.run(args, tasks[i], static_cast<char*>(call.workspace) + call.thread * scratch);
        });
    };
    return builder.kernel(GGML_TYPE_F32, {op.v->ne[0], op.v->ne[1]},
                          {op.q, op.k, op.v, op.g, op.beta}, run, scratch * builder.n_threads());
}

}  // namespace qn::cpu
