// Lowers the two ops of an attention layer, with a launch for each set of spans.
#include <algorithm>

#include "ops/cuda/attention/attention.h"
#include "ops/cuda/tier.h"
#include "ops/span_tables.h"

namespace qn::cuda {
namespace {

bool is_f16(const KvCache& cache) {
    return cache.k.type == GGML_TYPE_F16 && cache.v.type == GGML_TYPE_F16;
}

// Addresses are valid once the graph is allocated, and shapes at once.
struct Sets {
    Sets(Builder& builder, const AttentionHeads& heads, const KvCache& cache)
        : sets(builder.step().sets()),
          first_pages(page_table_offsets(sets)),
          positions(qn::positions(builder)),
          pages(page_table(builder, cache.group)),
          heads(heads),
          cache(cache) {}

    // Deep in a context, a lone short span goes as a prompt does, which reads each key once for all
    // its rows. Not so from Q8_0, which that kernel would first have to expand.
    bool shares_keys(const SpanSet& set) const {
        constexpr int kDeep = 4096;
        return set.n_spans == 1 && set.n_kv >= kDeep && is_f16(cache);
    }

    CachedTokens tokens(size_t index) const {
        const SpanSet& set = sets[index];
        const auto rows = [&](const KvRows& kv) {
            return CacheRows{row<char*>(pages, first_pages[index]), set.list_size(),
                             kv.type == GGML_TYPE_Q8_0, kv.row_bytes, kv.offset()};
        };
        const int n_seqs = shares_keys(set) ? 1 : set.n_lists();
        return {heads,
                n_seqs,
                set.n_rows / n_seqs,
                row<int32_t>(positions) + set.first_row,
                rows(cache.k),
                rows(cache.v)};
    }

    RopeArgs rope_args(size_t index, const QkNormRope& op, Tensor q) const {
        const int first = sets[index].first_row;
        const auto rows = [&](Tensor x) { return x ? rows_of(x).from_row(first) : Rows{}; };
        const Norm &q_norm = op.weights.q_norm, &k_norm = op.weights.k_norm;
        return {tokens(index), rows(op.q_gate),    rows(op.k),
                rows(op.v),    row(q_norm.weight), row(k_norm.weight),
                q_norm.eps,    k_norm.eps,         row(q) + first * heads.dim * heads.n_query};
    }

    std::vector<SpanSet> sets;
    std::vector<int> first_pages;
    Tensor positions, pages;
    AttentionHeads heads;
    KvCache cache;
};

}  // namespace

bool CudaTier::reads_pages(const AttentionHeads& heads) const {
    return AttentionWidths::has(heads.dim);
}

Tensor CudaTier::qk_norm_rope(Builder& builder, const QkNormRope& op) {
    if (!op.cache.is_paged) return nullptr;
    AttentionHeads heads = op.weights.heads;
    if (!op.q_gate) heads.n_query = 0;
    const Sets all(builder, heads, op.cache);
    const int64_t width = heads.dim * heads.n_query;
    const auto run = [=](const Call& call) {
        for (size_t i = 0; i < all.sets.size(); ++i)
            norm_rope_store(all.rope_args(i, op, call.out), call.stream);
    };
    return builder.kernel(GGML_TYPE_F32, op.q_gate ? Shape{width, op.k->ne[1]} : Shape{},
                          {op.q_gate, op.k, op.v, all.positions, all.pages}, run);
}

Tensor CudaTier::attention(Builder& builder, const Attention& op) {
    if (!op.cache.is_paged) return nullptr;
    const Sets all(builder, op.heads, op.cache);
    const auto args = [=](size_t i, Tensor y) {
        const SpanSet& set = all.sets[i];
        return AttentionArgs{all.tokens(i),
                             set.n_kv,
                             set.is_plain ? 1 : kShortSpan,
                             rows_of(op.q).from_row(set.first_row),
                             rows_of(op.q_gate).from_row(set.first_row),
                             y ? row(y, set.first_row) : nullptr};
    };
    size_t workspace = 0;
    for (size_t i = 0; i < all.sets.size(); ++i)
        workspace = std::max(workspace, attend_workspace(args(i, nullptr)));
    const auto run = [=](const Call& call) {
        for (size_t i = 0; i < all.sets.size(); ++i)
            attend(args(i, call.out), call.workspace, call.stream);
    };
    return builder.kernel(GGML_TYPE_F32, {op.q->ne[0], op.q->ne[1]},
                          {op.q, op.q_gate, all.positions, all.pages}, run, workspace);
}

std::vector<Tensor> CudaTier::rope_attention(Builder& builder, const RopeAttention& op) {
    const AttentionHeads& heads = op.weights.heads;
    const SpanSet last = builder.step().sets().back();
    if (!op.cache.is_paged || !is_f16(op.cache) || !last.is_plain || last.n_kv > kPageTokens ||
        !suits_first_page(heads))
        return {};
    const Sets all(builder, heads, op.cache);
    const auto run = [=](const Call& call) {
        attend_first_page(all.rope_args(0, op, call.out), row(call.out, 0, 1), call.stream);
    };
    Tensor both = builder.kernel(GGML_TYPE_F32, {heads.dim * heads.n_query, last.n_rows, 2},
                                 {op.q_gate, op.k, op.v, all.positions, all.pages}, run);
    builder.nodes().back().n_early_blocks = first_page_early_blocks(all.tokens(0));
    const auto result = [&](int i) {
        return builder.emit(ggml_view_2d(builder.ctx(), both, both->ne[0], both->ne[1], both->nb[1],
                                         i * both->nb[2]));
    };
    return {result(0), result(1)};
}

}  // namespace qn::cuda
