// The delta net's nodes.
#include <memory>

#include "ops/cpu/delta/kernels.h"
#include "ops/cpu/tier.h"

namespace qn::cpu {
namespace {

// One node, which runs `kernel` on the arguments that `bind` makes of the node's result.
template <class Args, class Bind>
Tensor add_node(Builder& builder, TaskQueue& queue, const DeltaKernel<Args>& kernel,
                const Args& sizes, const std::vector<Tensor>& sources, Bind bind) {
    const size_t scratch = kernel.scratch_bytes(sizes);
    const int n_seqs = builder.batch().n_seqs;
    const auto run = [=, &queue](const Call& call) {
        Args args = sizes;
        bind(args, call.out);
        const DeltaTasks tasks(args.heads, n_seqs, call.n_threads);
        queue.share(tasks.size(), call.thread, call.n_threads, [&](int i) {
            kernel.run(args, tasks[i], static_cast<char*>(call.workspace) + call.thread * scratch);
        });
    };
    return builder.kernel(GGML_TYPE_F32, {sizes.heads.value_width(), builder.batch().size()},
                          sources, run, scratch * builder.n_threads());
}

}  // namespace

Tensor CpuTier::delta_net(Builder& builder, const DeltaNet& op) {
    const DeltaWeights& w = op.weights;
    DeltaNetArgs sizes{};
    sizes.heads = w.heads;
    sizes.n_tokens = builder.batch().n_tokens;
    sizes.n_taps = int(w.conv->ne[0]);
    sizes.eps = w.out_norm.eps;
    const auto finished =
        std::make_shared<std::vector<std::atomic<int>>>(builder.batch().n_seqs * w.heads.n_key);

    const auto bind = [op, finished](DeltaNetArgs& args, Tensor out) {
        args.qkv = row(op.qkv), args.qkv_stride = row_stride(op.qkv);
        args.z = row(op.z), args.z_stride = row_stride(op.z);
        args.gates = row(op.gates), args.gates_stride = row_stride(op.gates);
        args.conv = row(op.weights.conv);
        args.a = row(op.weights.a);
        args.dt = row(op.weights.dt);
        args.norm = row(op.weights.out_norm.weight);
        args.conv_state = row(op.state.conv);
        args.state = row(op.state.recurrent);
        args.out = row(out);
        args.finished = finished->data();
    };
    return add_node(builder, tasks_, delta_net_kernel(isa_), sizes, {op.qkv, op.z, op.gates}, bind);
}

Tensor CpuTier::delta_rule(Builder& builder, const DeltaRule& op) {
    DeltaRuleArgs sizes{};
    sizes.heads = op.heads;
    sizes.n_tokens = builder.batch().n_tokens;
    sizes.scale = op.scale;
    sizes.state_transposed = true;

    const auto bind = [op](DeltaRuleArgs& args, Tensor out) {
        const auto array = [&](Tensor t, int width) {
            return HeadArray{t->data, false, args.n_tokens * row_stride(t), row_stride(t), width};
        };
        const int key_dim = op.heads.key_dim, value_dim = op.heads.value_dim;
        args.in = {array(op.q, key_dim), array(op.k, key_dim), array(op.v, value_dim),
                   array(op.g, 1), array(op.beta, 1)};
        args.out = array(out, value_dim);
        args.initial_state = args.final_state = row(op.state);
    };
    return add_node(builder, tasks_, delta_rule_kernel(isa_), sizes,
                    {op.q, op.k, op.v, op.g, op.beta}, bind);
}

}  // namespace qn::cpu
