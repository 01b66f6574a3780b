/* The delta rule alone, in flash-linear-attention's layout. The rules of qwen3next.h apply. */
#ifndef QWEN3NEXT_DELTA_H
#define QWEN3NEXT_DELTA_H

#include "qwen3next.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* BEGIN DECLARATIONS */

typedef struct {
    int32_t n_seqs, n_tokens, n_key_heads, n_value_heads, key_dim, value_dim;
    float scale;
} qn_delta_shape;

/* [B][T][H][width], with a contiguous last dimension. Strides count elements. */
typedef struct {
    void* data;
    bool bfloat16; /* else float32 */
    int64_t batch_stride, token_stride, head_stride;
} qn_head_array;

/* Operands in RAM, or their gradients. States are float32 [B][Hv][Dk][Dv], or NULL. */
typedef struct {
    qn_head_array q, k, v, g, beta, out;
    float* initial_state;
    float* final_state;
} qn_delta_arrays;

/* The CPU's tuned kernels, on the caller's memory. Without `gradients` it fills `out` and
 * `final_state`; with them, it reads those two of the gradients and fills the rest.
 * `offsets` is NULL, or packs the sequences into B = 1: the i-th starts at token offsets[i], and
 * n_tokens is the length of the longest. `normalize` takes q and k to unit length first. */
qn_status qn_delta_rule_cpu(const qn_delta_shape* shape, const int64_t* offsets, bool normalize,
                            int32_t n_threads, const qn_delta_arrays* operands,
                            const qn_delta_arrays* gradients);

/* The rule as a graph, for any device and any kernels. */
typedef struct qn_delta_rule qn_delta_rule;

/* Contiguous float32. A run advances the state, or takes its gradient back, in place. */
typedef enum {
    QN_DELTA_Q,     /* [B][T][Hk][Dk] */
    QN_DELTA_K,     /* [B][T][Hk][Dk] */
    QN_DELTA_V,     /* [B][T][Hv][Dv] */
    QN_DELTA_G,     /* [B][T][Hv] */
    QN_DELTA_BETA,  /* [B][T][Hv] */
    QN_DELTA_STATE, /* [B][Hv][Dv][Dk], transposed */
    QN_DELTA_OUT,   /* [B][T][Hv][Dv] */
    QN_DELTA_D_Q,   /* and the gradients of each */
    QN_DELTA_D_K,
    QN_DELTA_D_V,
    QN_DELTA_D_G,
    QN_DELTA_D_BETA,
    QN_DELTA_D_STATE,
    QN_DELTA_D_OUT,
    QN_DELTA_OPERANDS
} qn_delta_operand;

qn_status qn_delta_rule_open(const char* device, qn_kernels kernels, int32_t n_threads,
                             qn_delta_rule** rule);
void qn_delta_rule_close(qn_delta_rule* rule);

/* Builds the forward pass, or the backward pass of one sequence. `addresses` says where each
 * operand lies in the device's memory. For those that are NULL it has its own, starting at zero. */
qn_status qn_delta_rule_prepare(qn_delta_rule* rule, const qn_delta_shape* shape, bool backward,
                                void* const* addresses);

qn_status qn_delta_rule_write(qn_delta_rule* rule, qn_delta_operand operand, const float* data,
                              size_t count);
qn_status qn_delta_rule_read(qn_delta_rule* rule, qn_delta_operand operand, float* data,
                             size_t count);

/* Runs it `repeats` times and returns when the device has finished. */
qn_status qn_delta_rule_run(qn_delta_rule* rule, int32_t repeats);

/* As qn_report. */
qn_status qn_delta_rule_report(qn_delta_rule* rule, const char** json);

/* END DECLARATIONS */

#ifdef __GNUC__
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
