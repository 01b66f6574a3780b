// The nodes of an attention layer.
#include <cmath>

#include "ops/cpu/attention/kernels.h"
#include "ops/cpu/tier.h"

namespace qn::cpu {
namespace {

CacheRows rows_of(Tensor cache) {
    return {static_cast<char*>(cache->data), cache->type == GGML_TYPE_Q8_0, int64_t(cache->nb[1]),
            int64_t(cache->nb[2])};
}

// The tensors of an AttentionStep.
struct Step {
    Step(Builder& builder, const AttentionHeads& heads, const KvCache& cache, Tensor q_gate)
        : batch(builder.batch()),
          heads(heads),
          cache(cache),
          q_gate(q_gate),
          positions(builder.positions()) {}

    Shape shape() const { return {heads.dim * heads.n_query, batch.size()}; }

    template <class Args>
    Args bind(float* out) const {
        Args args{};
        static_cast<AttentionStep&>(args) = {heads,
                                             batch.n_seqs,
                                             batch.n_tokens,
                                             static_cast<int32_t*>(positions->data),
                                             rows_of(cache.k),
                                             rows_of(cache.v),
                                             static_cast<float*>(q_gate->data),
                                             row_stride(q_gate),
                                             out};
        return args;
    }

    Batch batch;
    AttentionHeads heads;
    KvCache cache;
    Tensor q_gate, positions;
};

}  // namespace

Tensor CpuTier::qk_norm_rope(Builder& builder, const QkNormRope& op) {
    const AttentionHeads& heads = op.weights.heads;
    if (heads.dim % kHeadMultiple != 0) return nullptr;
    const Step step(builder, heads, op.cache, op.q_gate);
    const RopeKernel kernel = rope_kernel(isa_);
    const size_t scratch = kernel.scratch_bytes(step.bind<RopeArgs>(nullptr));
    std::vector<double> frequencies;
    for (int i = 0; i < heads.rope_dim; i += 2) {
        frequencies.push_back(std::pow(double(heads.rope_base), -double(i) / heads.rope_dim));
    }

    const auto run = [this, op, step, kernel, scratch, frequencies](const Call& call) {
        auto args = step.bind<RopeArgs>(row(call.out));
        args.k = row(op.k), args.k_stride = row_stride(op.k);
        args.v = row(op.v), args.v_stride = row_stride(op.v);
        args.q_norm = row(op.weights.q_norm.weight), args.q_eps = op.weights.q_norm.eps;
        args.k_norm = row(op.weights.k_norm.weight), args.k_eps = op.weights.k_norm.eps;
        args.frequencies = frequencies.data();
        tasks_.share(step.batch.size(), call.thread, call.n_threads, [&](int token) {
            kernel.run(args, token, static_cast<char*>(call.workspace) + call.thread * scratch);
        });
    };
    return builder.kernel(GGML_TYPE_F32, step.shape(), {op.q_gate, op.k, op.v, step.positions}, run,
                          scratch * builder.n_threads());
}

Tensor CpuTier::attention(Builder& builder, const Attention& op) {
    if (op.heads.dim % kHeadMultiple != 0) return nullptr;
    const Step step(builder, op.heads, op.cache, op.q_gate);
    const AttentionKernel kernel =
        step.batch.n_tokens == 1 ? decode_attention_kernel(isa_) : prompt_attention_kernel(isa_);

    // The workspace holds the partial results, then each thread's scratch.
    const auto bind = [step, q = op.q, n_threads = builder.n_threads()](float* out,
                                                                        void* workspace) {
        auto args = step.bind<AttentionArgs>(out);
        args.q = static_cast<float*>(q->data), args.q_stride = row_stride(q);
        args.n_kv = step.batch.n_kv;
        args.n_threads = n_threads;
        args.partials = static_cast<float*>(workspace);
        return args;
    };
    const AttentionArgs sizes = bind(nullptr, nullptr);
    const size_t partials = kernel.partial_bytes(sizes), scratch = kernel.scratch_bytes(sizes);
    const size_t workspace = partials + scratch * builder.n_threads();

    const auto attend = [this, bind, kernel, partials, scratch](const Call& call) {
        const AttentionArgs args = bind(row(call.out), call.workspace);
        char* memory = static_cast<char*>(call.workspace) + partials + call.thread * scratch;
        tasks_.share(kernel.n_tasks(args), call.thread, call.n_threads,
                     [&](int task) { kernel.run(args, task, memory); });
    };
    const Tensor attended = builder.kernel(GGML_TYPE_F32, partials ? Shape{} : step.shape(),
                                           {op.q, op.q_gate, step.positions}, attend, workspace);
    if (!partials) return attended;

    const auto merge = [bind, kernel](const Call& call) {
        const AttentionArgs args = bind(row(call.out), call.workspace);
        const int n_query = args.heads.n_query, count = args.n_seqs * args.n_tokens * n_query;
        for (int i = call.thread; i < count; i += call.n_threads) {
            kernel.merge(args, i / n_query, i % n_query);
        }
    };
    return builder.kernel(GGML_TYPE_F32, step.shape(), {attended, op.q_gate, step.positions}, merge,
                          workspace);
}

}  // namespace qn::cpu
