// The kernels of an attention layer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "model/weights.h"
#include "ops/cpu/isa.h"
#include "state/layer_state.h"

namespace qn::cpu {

// A head's width must be a multiple of this, which is the block of Q8_0.
inline constexpr int kHeadMultiple = 32;

struct CacheRows {
    char* const* pages;  // a list for each sequence
    int list_size;
    bool quantized;             // Q8_0, else F16
    int64_t row_bytes, offset;  // the first row's, in each page
};

// What both ops of the layer know: several tokens of one sequence, or one each of several. The rows
// of a short span count as sequences with the same pages.
struct AttentionStep {
    AttentionHeads heads;
    int n_seqs, n_tokens;
    const int32_t* positions;
    CacheRows keys, values;
    const float* q_gate;
    int64_t q_gate_stride;  // strides count floats
    float* out;
};

// As ops/qk_norm_rope.h has it.
struct RopeArgs : AttentionStep {
    const float *k, *v;
    int64_t k_stride, v_stride;
    const float *q_norm, *k_norm;
    float q_eps, k_eps;
    const double* frequencies;  // [rope_dim / 2]
    float magnitude;            // of the turned elements
};

struct RopeKernel {
    size_t (*scratch_bytes)(const RopeArgs&);
    void (*run)(const RopeArgs&, int token, void* scratch);
};

// As ops/attention.h has it.
struct AttentionArgs : AttentionStep {
    const float* q;
    int64_t q_stride;
    int n_kv;       // above every position
    int n_threads;  // shapes the tasks, but not their results
    float* partials;
};

// A step of few tokens has too few queries to keep the threads busy, so it cuts the context into
// pieces, by its length alone. The tasks then leave partial results, and merge() must follow for
// every token and query head. Sizes in bytes are whole cache lines and need no pointer to be set.
struct AttentionKernel {
    size_t (*partial_bytes)(const AttentionArgs&);  // 0 if there is nothing to merge
    size_t (*scratch_bytes)(const AttentionArgs&);
    int (*n_tasks)(const AttentionArgs&);
    void (*run)(const AttentionArgs&, int task, void* scratch);
    void (*merge)(const AttentionArgs&, int token, int head);
};

QN_KERNEL_TABLE(RopeKernel, rope_kernel)
QN_KERNEL_TABLE(AttentionKernel, decode_attention_kernel)  // one token of each sequence
QN_KERNEL_TABLE(AttentionKernel, prompt_attention_kernel)  // several of one

}  // namespace qn::cpu
