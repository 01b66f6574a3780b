// The CPU's kernels of the delta rule, called on the user's arrays as they lie.

#include <algorithm>
#include <climits>

#include "model/config.h"
#include "ops/cpu/delta/kernels.h"
#include "ops/cpu/tasks.h"
#include "runtime/delta_rule.h"

namespace qn {
namespace {

// Calls work(thread, n_threads) on ggml's threads. With OpenMP those are PyTorch's too, so that no
// idle pool spins against a busy one.
template <class Work>
void in_parallel(int n_threads, Work work) {
    const auto call = [](ggml_tensor*, int thread, int count, void* user) {
        (*static_cast<Work*>(user))(thread, count);
    };
    const ggml_context_ptr ctx = make_context(1, 1);
    ggml_cgraph* graph = ggml_new_graph_custom(ctx.get(), 1, /*grads=*/false);
    ggml_build_forward_expand(graph, ggml_custom_4d(ctx.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr,
                                                    0, call, GGML_N_TASKS_MAX, &work));
    ggml_cplan plan = ggml_graph_plan(graph, n_threads, nullptr);
    ggml_graph_compute(graph, &plan);
}

template <class Args>
void run(const cpu::DeltaKernel<Args>& kernel, const Args& args, const cpu::DeltaTasks& tasks,
         int n_threads) {
    n_threads = std::min(n_threads, tasks.size());
    const size_t size = kernel.scratch_bytes(args);
    const Buffer scratch(cpu_device(), cpu_device().buffer_type(), size * n_threads,
                         "the delta rule");
    cpu::TaskQueue queue;
    in_parallel(n_threads, [&](int thread, int count) {
        queue.share(tasks.size(), thread, count,
                    [&](int i) { kernel.run(args, tasks[i], scratch.base() + thread * size); });
    });
}

cpu::HeadArray convert(const qn_head_array& x) {
    return {x.data, x.bfloat16, x.batch_stride, x.token_stride, x.head_stride};
}

cpu::DeltaOperands convert(const qn_delta_arrays& x) {
    return {convert(x.q), convert(x.k), convert(x.v), convert(x.g), convert(x.beta)};
}

}  // namespace

void run_delta_rule_on_cpu(const qn_delta_shape& shape, const int64_t* offsets, bool normalize,
                           int n_threads, const qn_delta_arrays& operands,
                           const qn_delta_arrays* gradients) {
    const DeltaHeads heads = checked_heads(shape);
    require_count("n_threads", n_threads, GGML_MAX_N_THREADS);
    require_count("The number of sequences", shape.n_seqs, INT_MAX / 2 / heads.n_value);
    require_count("The length", shape.n_tokens, 1 << 30);
    for (int i = 0; offsets && i < shape.n_seqs; ++i) {
        require(offsets[i] >= 0 && offsets[i] <= offsets[i + 1] &&
                    offsets[i + 1] - offsets[i] <= shape.n_tokens,
                "Sequence ", i, " has wrong offsets.");
    }

    const cpu::Isa isa = cpu::chosen_isa();
    const cpu::DeltaRuleArgs args{heads,
                                  shape.n_tokens,
                                  offsets,
                                  shape.scale,
                                  normalize,
                                  convert(operands),
                                  convert(gradients ? gradients->out : operands.out),
                                  operands.initial_state,
                                  operands.final_state,
                                  /*state_transposed=*/false};
    if (gradients) {
        run(cpu::delta_backward_kernel(isa),
            {args, gradients->final_state, convert(*gradients), gradients->initial_state},
            cpu::DeltaTasks(heads, shape.n_seqs, /*n_threads=*/1), n_threads);
    } else {
        run(cpu::delta_rule_kernel(isa), args, cpu::DeltaTasks(heads, shape.n_seqs, n_threads),
            n_threads);
    }
}

}  // namespace qn
