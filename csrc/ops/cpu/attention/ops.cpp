// The nodes of an attention layer.
#include <algorithm>
#include <cmath>
#include <memory>

#include "ops/cpu/attention/kernels.h"
#include "ops/cpu/tier.h"
#include "ops/rope_angles.h"
#include "ops/span_tables.h"

namespace qn::cpu {
namespace {

// What the kernels' arguments are made of. Before the graph is allocated, they have only sizes.
class Sets {
public:
    Sets(Builder& builder, const AttentionHeads& heads, const KvCache& cache, Tensor q_gate)
        : sets(builder.step().sets()),
          positions(qn::positions(builder)),
          pages(page_table(builder, cache.group)),
          heads_(heads),
          cache_(cache),
          q_gate_(q_gate),
          first_pages_(page_table_offsets(sets)) {}

    template <class Args>
    Args bind(size_t index, Tensor out) const {
        const SpanSet& set = sets[index];
        Args args{};
        args.heads = heads_;
        args.n_seqs = set.n_lists(), args.n_tokens = set.n_rows / set.n_lists();
        if (!out) return args;
        const auto rows = [&](const KvRows& kv) {
            return CacheRows{row<char*>(pages, first_pages_[index]), set.list_size(),
                             kv.type == GGML_TYPE_Q8_0, kv.row_bytes, kv.offset()};
        };
        args.positions = row<int32_t>(positions) + set.first_row;
        args.keys = rows(cache_.k), args.values = rows(cache_.v);
        if (!q_gate_) return args;
        args.q_gate = row(q_gate_, set.first_row), args.q_gate_stride = row_stride(q_gate_);
        args.out = row(out, set.first_row);
        return args;
    }

    const std::vector<SpanSet> sets;
    const Tensor positions, pages;

private:
    const AttentionHeads heads_;
    const KvCache cache_;
    const Tensor q_gate_;
    const std::vector<int> first_pages_;
};

// The workspace holds each set's partial results, then each thread's scratch.
class AttentionJob {
public:
    AttentionJob(Builder& builder, Isa isa, const Attention& op)
        : sets_(builder, op.heads, op.cache, op.q_gate), q_(op.q), n_threads_(builder.n_threads()) {
        for (const SpanSet& set : sets_.sets) {
            const auto kernel =
                set.is_short ? decode_attention_kernel(isa) : prompt_attention_kernel(isa);
            parts_.push_back({kernel, partial_bytes_, n_tasks_, 0});
            const AttentionArgs sizes = bind(parts_.size() - 1, nullptr, nullptr);
            parts_.back().partial_bytes = kernel.partial_bytes(sizes);
            partial_bytes_ += parts_.back().partial_bytes;
            n_tasks_ += kernel.n_tasks(sizes);
            scratch_bytes_ = std::max(scratch_bytes_, kernel.scratch_bytes(sizes));
        }
    }

    const Sets& sets() const { return sets_; }
    bool merges() const { return partial_bytes_ > 0; }
    size_t workspace_bytes() const { return partial_bytes_ + scratch_bytes_ * n_threads_; }

    void attend(const Call& call, TaskQueue& queue) const {
        char* scratch =
            static_cast<char*>(call.workspace) + partial_bytes_ + call.thread * scratch_bytes_;
        queue.share(n_tasks_, call.thread, call.n_threads, [&](int task) {
            size_t i = parts_.size() - 1;
            while (parts_[i].first_task > task) --i;
            parts_[i].kernel.run(bind(i, call.out, call.workspace), task - parts_[i].first_task,
                                 scratch);
        });
    }

    void merge(const Call& call) const {
        for (size_t i = 0; i < parts_.size(); ++i) {
            const AttentionArgs args = bind(i, call.out, call.workspace);
            const int n_query = args.heads.n_query;
            const int count = parts_[i].partial_bytes ? sets_.sets[i].n_rows * n_query : 0;
            for (int query = call.thread; query < count; query += call.n_threads)
                parts_[i].kernel.merge(args, query / n_query, query % n_query);
        }
    }

private:
    struct Part {
        AttentionKernel kernel;
        size_t first_byte;
        int first_task;
        size_t partial_bytes;
    };

    AttentionArgs bind(size_t index, Tensor out, void* workspace) const {
        const SpanSet& set = sets_.sets[index];
        auto args = sets_.bind<AttentionArgs>(index, out);
        args.n_kv = set.n_kv, args.n_threads = n_threads_;
        if (!out) return args;
        args.q = row(q_, set.first_row), args.q_stride = row_stride(q_);
        args.partials = static_cast<float*>(workspace) + parts_[index].first_byte / sizeof(float);
        return args;
    }

    const Sets sets_;
    const Tensor q_;
    const int n_threads_;
    std::vector<Part> parts_;
    int n_tasks_ = 0;
    size_t partial_bytes_ = 0, scratch_bytes_ = 0;
};

}  // namespace

bool CpuTier::reads_pages(const AttentionHeads& heads) const {
    return heads.dim % kHeadMultiple == 0;
}

Tensor CpuTier::qk_norm_rope(Builder& builder, const QkNormRope& op) {
    if (!op.cache.is_paged) return nullptr;
    AttentionHeads heads = op.weights.heads;
    if (!op.q_gate) heads.n_query = 0;
    const Sets sets(builder, heads, op.cache, op.q_gate);
    const RopeKernel kernel = rope_kernel(isa_);
    const size_t scratch = kernel.scratch_bytes(sets.bind<RopeArgs>(0, nullptr));
    const RopeStretch stretch(heads);
    std::vector<double> frequencies;
    for (int i = 0; i < heads.rope_dim; i += 2) {
        frequencies.push_back(std::pow(double(heads.rope_base), -double(i) / heads.rope_dim) *
                              stretch(i / 2));
    }

    const auto run = [=](const Call& call) {
        tasks_.share(int(op.k->ne[1]), call.thread, call.n_threads, [&](int token) {
            size_t index = sets.sets.size() - 1;
            while (sets.sets[index].first_row > token) --index;
            const int first = sets.sets[index].first_row;
            auto args = sets.bind<RopeArgs>(index, call.out);
            args.k = row(op.k, first), args.k_stride = row_stride(op.k);
            args.v = row(op.v, first), args.v_stride = row_stride(op.v);
            args.q_norm = row(op.weights.q_norm.weight), args.q_eps = op.weights.q_norm.eps;
            args.k_norm = row(op.weights.k_norm.weight), args.k_eps = op.weights.k_norm.eps;
            args.frequencies = frequencies.data(), args.magnitude = stretch.magnitude;
            kernel.run(args, token - first,
                       static_cast<char*>(call.workspace) + call.thread * scratch);
        });
    };
    const Shape shape = op.q_gate ? Shape{heads.dim * heads.n_query, op.k->ne[1]} : Shape{};
    return builder.kernel(GGML_TYPE_F32, shape, {op.q_gate, op.k, op.v, sets.positions, sets.pages},
                          run, scratch * builder.n_threads());
}

Tensor CpuTier::attention(Builder& builder, const Attention& op) {
    if (!op.cache.is_paged) return nullptr;
    const auto job = std::make_shared<const AttentionJob>(builder, isa_, op);
    const Tensor y = builder.kernel(
        GGML_TYPE_F32, {op.q->ne[0], op.q->ne[1]},
        {op.q, op.q_gate, job->sets().positions, job->sets().pages},
        [this, job](const Call& call) { job->attend(call, tasks_); }, job->workspace_bytes());
    if (!job->merges()) return y;
    return builder.kernel_in_place(y, {op.q_gate}, [job](const Call& call) { job->merge(call); });
}

}  // namespace qn::cpu
