// An attention layer on the GPU: ops/qk_norm_rope.h and ops/attention.h over raw pointers.
#pragma once

#include <cstddef>

#include "model/weights.h"
#include "ops/cuda/head_width.h"
#include "ops/cuda/rows.h"
#include "state/layer_state.h"

namespace qn::cuda {

using AttentionWidths = HeadWidths<64, 128, 256>;

// The keys or the values of a cache.
struct CacheRows {
    char* const* pages;  // a list for each sequence
    int list_size;
    bool is_q8;                 // Q8_0, or else F16
    int64_t row_bytes, offset;  // the first row's, in each page

    constexpr char* page(int seq, unsigned position) const {
        return pages[seq * list_size + position / kPageTokens];
    }
    // Within the page. Rows are row_bytes apart up to its end.
    constexpr int64_t head(unsigned position, int kv_head, int dim) const {
        return offset + position % kPageTokens * row_bytes +
               kv_head * (is_q8 ? dim / 32 * 34 : 2 * dim);
    }
};

// Several tokens of one sequence, or one token each of several. The rows of a short span count as
// sequences with the same pages.
struct CachedTokens {
    AttentionHeads heads;
    int n_seqs, n_tokens;
    const int32_t* positions;
    CacheRows keys, values;

    constexpr int size() const { return n_seqs * n_tokens; }
    constexpr int group() const { return heads.n_query / heads.n_kv; }
};

struct RopeArgs : CachedTokens {
    Rows q_gate, k, v;  // with no query heads, only the cache is written
    const float *q_norm, *k_norm;
    float q_eps, k_eps;
    float* y;
};

void norm_rope_store(const RopeArgs& args, void* stream);

struct AttentionArgs : CachedTokens {
    int n_kv;        // a multiple of kPageTokens above every position
    int n_fresh;     // the most rows of a sequence that this step has written
    Rows q, q_gate;  // 16-byte aligned
    float* y;

    // A query row is one head of one token, numbered as in y.
    constexpr int64_t n_rows() const { return int64_t(size()) * heads.n_query; }
    constexpr const float* gate(int token, int head) const {
        return q_gate[token] + (2 * head + 1) * heads.dim;
    }
};

size_t attend_workspace(const AttentionArgs& args);
void attend(const AttentionArgs& args, void* workspace, void* stream);

// Both of the above in one kernel, for one token of each sequence, at a position below kPageTokens.
// The caches are F16.
bool suits_first_page(const AttentionHeads& heads);
void attend_first_page(const RopeArgs& args, float* y, void* stream);

// The multiprocessors that the kernel before should leave idle, so that this one can start early.
int first_page_early_blocks(const CachedTokens& tokens);

}  // namespace qn::cuda
