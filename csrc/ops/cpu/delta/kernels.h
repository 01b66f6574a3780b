// The delta net's kernels. Each runs one task: some value heads of one key head, over one sequence.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "model/weights.h"
#include "ops/cpu/isa.h"
#include "state/layer_state.h"

namespace qn::cpu {

struct DeltaTask {
    int seq, key_head;
    int first, count;  // of the key head's group of value heads
};

// How work is cut into tasks. Every cut gives the same bits.
class DeltaTasks {
public:
    // A key head's value heads share its products and stay together, unless threads would idle.
    DeltaTasks(const DeltaHeads& heads, int n_seqs, int n_threads)
        : n_key_(heads.n_key), group_(heads.group()), n_groups_(n_seqs * heads.n_key) {
        const auto time = [&](int parts) {
            return ceil_div(n_groups_ * parts, n_threads) * (1 + 5 * group_ / parts);
        };
        for (int parts = 2; parts <= group_; ++parts) {
            if (group_ % parts == 0 && time(parts) < time(parts_)) parts_ = parts;
        }
    }

    int size() const { return n_groups_ * parts_; }

    DeltaTask operator[](int i) const {
        const int count = group_ / parts_, group = i / parts_;
        return {group / n_key_, group % n_key_, i % parts_ * count, count};
    }

private:
    int n_key_, group_, n_groups_, parts_ = 1;
};

// As ops/delta_net.h has it, for one span. Strides count floats.
struct DeltaNetArgs {
    DeltaLayout layout;
    int n_tokens;
    float eps;
    const float *qkv, *z, *gates;
    int64_t qkv_stride, z_stride, gates_stride;
    const float *conv, *a, *dt, *norm;
    float* state;
    float* record;  // null unless the span is tentative
    float* out;
    // [n_key], zero before and after: how many of a key head's value heads are done.
    std::atomic<int>* finished;
};

// An array [batch][token][head][width] whose last dimension is contiguous. Strides count elements.
struct HeadArray {
    void* data;
    bool bf16;  // else float32
    int64_t batch_stride, token_stride, head_stride;
};

// What the rule reads, or the gradients of it.
struct DeltaOperands {
    HeadArray q, k, v, g, beta;
};

// As ops/delta_rule.h has it, with what the library function adds.
struct DeltaRuleArgs {
    DeltaHeads heads;
    int n_tokens;            // of each sequence; with offsets, of the longest
    const int64_t* offsets;  // null, or sequence i is the tokens [offsets[i], offsets[i + 1])
    float scale;
    bool normalize;  // q and k become x / sqrt(sum(x^2) + kDeltaNormEps)
    DeltaOperands in;
    HeadArray out;
    // [seqs][n_value][key_dim][value_dim], or with the last two swapped. They may be the same
    // array.
    const float* initial_state;  // null for zeros
    float* final_state;          // null if unwanted
    bool state_transposed;
};

// The gradients of the rule's operands, from those of its results. A task must have a whole group.
// Here `out` holds the output's gradient, and final_state is not used.
struct DeltaBackwardArgs : DeltaRuleArgs {
    const float* d_final_state;  // null for zeros
    DeltaOperands gradients;
    float* d_initial_state;  // null if unwanted
};

inline constexpr float kDeltaNormEps = 1e-6f;

// Scratch memory starts on a cache line, and its size is a whole number of them.
template <class Args>
struct DeltaKernel {
    size_t (*scratch_bytes)(const Args&);
    void (*run)(const Args&, DeltaTask, void* scratch);
};

// As ops/commit.h has it, for one value head of one layer and span.
struct CommitKernel {
    void (*run)(const DeltaLayout&, float* state, const float* record, int n_tokens, int head);
};

QN_KERNEL_TABLE(CommitKernel, commit_kernel)
QN_KERNEL_TABLE(DeltaKernel<DeltaNetArgs>, delta_net_kernel)
QN_KERNEL_TABLE(DeltaKernel<DeltaRuleArgs>, delta_rule_kernel)
QN_KERNEL_TABLE(DeltaKernel<DeltaBackwardArgs>, delta_backward_kernel)

}  // namespace qn::cpu
