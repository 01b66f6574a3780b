/* The C interface of qwen3next-ggml. Python reads its declarations from this file.
 *
 * A call that can fail returns a status and leaves the reason in qn_last_error(). No call aborts on
 * bad input. A model is immutable and may be shared by threads; every other handle serves one
 * thread at a time. Strings are UTF-8. Closing NULL does nothing. */
#ifndef QWEN3NEXT_H
#define QWEN3NEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* These functions are the library's only visible symbols. */
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* BEGIN DECLARATIONS */

typedef enum {
    QN_OK,
    QN_INVALID_ARGUMENT,
    QN_MODEL_FILE_ERROR,
    QN_DEVICE_ERROR, /* includes too little memory, on the host as well */
    QN_CONTEXT_FULL,
    QN_CANCELLED,
    QN_INTERNAL_ERROR
} qn_status;

/* Why this thread's last call failed. It may quote bytes from a file. */
const char* qn_last_error(void);

typedef enum { QN_LOG_DEBUG, QN_LOG_INFO, QN_LOG_WARNING } qn_log_level;

/* Takes the oldest pending message, ours or ggml's; NULL when there is none. Messages queue up so
 * that no native thread ever calls into Python. The text lasts until this thread's next call. */
const char* qn_next_log(qn_log_level* level);

/* ---- Devices ---- */

typedef struct {
    const char* name;        /* as `devices` arguments spell it: "cpu", "cuda:0", "vulkan:1" */
    const char* ggml_name;   /* as llama.cpp spells it: "CPU", "CUDA0" */
    const char* description; /* the product's name */
    const char* tuned;       /* its tuned kernels ("avx2", "cuda"), or "" if it has none */
    uint64_t free_bytes;
    uint64_t total_bytes;
} qn_device_info;

int32_t qn_device_count(void);
qn_status qn_device_describe(int32_t index, qn_device_info* info);

/* Measures how many bytes a second `device` reads from its memory. */
qn_status qn_device_bandwidth(const char* device, int32_t n_threads, double* bytes_per_second);

/* ---- Models ---- */

typedef struct qn_model qn_model;

typedef enum {
    QN_KERNELS_AUTO,     /* tuned where possible */
    QN_KERNELS_PORTABLE, /* stock ggml ops, with ggml's own delta rule where it has one */
    QN_KERNELS_CHUNKED   /* stock ggml ops, with the chunked delta rule */
} qn_kernels;

typedef enum { QN_KV_F16, QN_KV_Q8_0 } qn_kv_type;

typedef struct {
    int32_t n_ctx;     /* tokens that each slot can hold */
    int32_t n_slots;   /* sequences held side by side */
    int32_t n_ubatch;  /* most tokens in one step */
    int32_t n_threads; /* at least 1 */
    qn_kv_type type_k;
    qn_kv_type type_v;
} qn_context_options;

typedef enum { QN_ROPE_FILE, QN_ROPE_NONE, QN_ROPE_LINEAR, QN_ROPE_YARN } qn_rope_scaling;

/* Settings that replace the file's. Zero keeps the file's. */
typedef struct {
    qn_rope_scaling scaling;
    float factor;
    int32_t original_context;
    float base;
} qn_rope_overrides;

typedef struct {
    /* Comma-separated, in layer order: "auto", "cpu", "cuda", "cuda:1", "rpc:HOST:PORT", ...
     * A device named twice forms two stages. */
    const char* devices;
    const float* tensor_split; /* each device's share of the layers; none: by free memory */
    int32_t n_tensor_split;
    qn_kernels kernels;
    int32_t n_gpu_layers;       /* the last this many layers leave the CPU; negative: all */
    int32_t n_cpu_moe;          /* the first this many layers' experts stay in RAM; negative: fit */
    qn_context_options context; /* what fitting and splitting leave room for */
    /* Whether to load a prediction block: that of the file at `draft_path`, which must be usable,
     * or if that is NULL the model's own, which is left out with a warning if it is not. */
    bool load_draft;
    const char* draft_path;
    /* Called on the loading thread while weights are copied; false cancels. May be NULL. */
    bool (*progress)(uint64_t done_bytes, uint64_t total_bytes, void* user);
    void* user;
    qn_rope_overrides rope;
} qn_model_options;

typedef struct {
    const char* architecture;
    const char* devices; /* resolved: "cuda:0,cuda:1" */
    int32_t n_vocab;
    int32_t n_layer;
    int32_t n_embd;
    int32_t n_ctx_train;
    int32_t n_gpu_layers;      /* resolved */
    int32_t n_cpu_moe;         /* resolved */
    bool has_prediction_block; /* one was loaded */
    bool has_tokenizer;
    int32_t bos_token; /* -1 if none */
    int32_t eos_token; /* -1 if none */
    bool add_bos;
    uint64_t n_params;
    uint64_t weight_bytes;
    uint64_t weight_bytes_per_token; /* read by one decode step */
    uint64_t state_bytes;            /* recurrent and conv state of one sequence */
} qn_model_info;

/* `path` may name any shard of a set. */
qn_status qn_model_open(const char* path, const qn_model_options* options, qn_model** model);

/* The weights are released once the model's contexts are closed too. */
void qn_model_close(qn_model* model);

void qn_model_describe(const qn_model* model, qn_model_info* info);

/* A string or number from the file's header, as text; NULL if absent or an array. */
const char* qn_model_metadata(const qn_model* model, const char* key);

/* What tells whether saved state belongs to a model. They are the same on every device. */
typedef struct {
    uint64_t model;     /* every setting that changes the maths, and rows of each trunk matrix */
    uint64_t version_1; /* as version 1 of the session file has it, which covers less */
    uint64_t draft;     /* rows of each matrix of the prediction block; 0 if none is loaded */
} qn_fingerprints;

/* They are taken beside the load, and this waits until they are ready. */
qn_status qn_model_fingerprints(const qn_model* model, qn_fingerprints* fingerprints);

/* ---- Text ---- */

/* Stores the token count in `n_tokens`, and the tokens if `capacity` holds them all. Adds no BOS.
 * `parse_special` turns control tokens' spellings into those tokens; user-defined ones always are.
 */
qn_status qn_tokenize(const qn_model* model, const char* text, size_t length, bool parse_special,
                      int32_t* tokens, size_t capacity, size_t* n_tokens);

typedef struct {
    const char* bytes; /* not terminated, and maybe part of a character; lasts as the model does */
    size_t length;
    bool control;
    bool user_defined;
    bool ends_generation;
} qn_token_info;

qn_status qn_token_describe(const qn_model* model, int32_t token, qn_token_info* info);

/* ---- Contexts: the state of some sequences, and the means to advance them ---- */

typedef struct qn_context qn_context;

qn_status qn_context_open(const qn_model* model, const qn_context_options* options,
                          qn_context** context);
void qn_context_close(qn_context* context);

typedef enum { QN_LOGITS_NONE, QN_LOGITS_LAST, QN_LOGITS_ALL } qn_logits_mode;

/* One micro-batch: up to n_ubatch tokens for one slot, or one token each for adjacent slots. */
typedef struct {
    const int32_t* tokens; /* [n_seqs][n_tokens] */
    int32_t n_tokens;
    int32_t first_slot;
    int32_t n_seqs;
    qn_logits_mode logits; /* LAST keeps a row for each sequence, ALL one for each token */
    int32_t n_candidates;  /* the largest qn_sampler_candidates() of those that will sample, or 0 */
} qn_step;

/* Appends the tokens and returns when the device has finished. A refused step changes nothing; if
 * the device fails during one, its slots are emptied. */
qn_status qn_eval(qn_context* context, const qn_step* step);

/* Copies the last step's logits, [rows][n_vocab]. `count` must be their number. */
qn_status qn_logits(qn_context* context, float* logits, size_t count);

/* A row of them where it lies in RAM, until the next step. From a GPU, the first call fetches all
 * rows. */
qn_status qn_logits_row(qn_context* context, int32_t row, const float** logits);

/* How many tokens the slot holds; -1 if there is no such slot. */
int32_t qn_slot_length(const qn_context* context, int32_t slot);
qn_status qn_slot_reset(qn_context* context, int32_t slot);
qn_status qn_slot_copy(qn_context* context, int32_t from, int32_t to);

/* A checkpoint: state_bytes of float32, the same on every device. For each delta layer it holds the
 * conv state [kernel - 1][channels], then the recurrent state [value head][Dv][Dk]. Writing one
 * sets the slot's length; the caller vouches that the KV cache holds the first `length` tokens. */
qn_status qn_state_read(qn_context* context, int32_t slot, void* data, size_t size);
qn_status qn_state_write(qn_context* context, int32_t slot, int32_t length, const void* data,
                         size_t size);

/* KV cache rows of the tokens [first, first + count), the same on every device: for each attention
 * layer, `count` rows of keys and then of values, in the context's types. */
size_t qn_kv_bytes_per_token(const qn_context* context);
qn_status qn_kv_read(qn_context* context, int32_t slot, int32_t first, int32_t count, void* data,
                     size_t size);
qn_status qn_kv_write(qn_context* context, int32_t slot, int32_t first, int32_t count,
                      const void* data, size_t size);

/* ---- Sampling ---- */

typedef struct qn_sampler qn_sampler;

typedef struct {
    int32_t token;
    float value;
} qn_token_value;

/* Applied in llama.cpp's order: biases, penalties, top-k, top-p, min-p, temperature. */
typedef struct {
    float temperature;      /* 0: greedy */
    int32_t top_k;          /* 0: off */
    float top_p;            /* 1: off */
    float min_p;            /* 0: off */
    int32_t penalty_last_n; /* 0: off */
    float repeat_penalty;   /* 1: off */
    float frequency_penalty;
    float presence_penalty;
    uint32_t seed;                /* every value is a fixed seed */
    const qn_token_value* biases; /* added to logits; -inf rules a token out */
    int32_t n_biases;
    int32_t n_logprobs; /* how many of the best tokens to report with each choice; -1: no report */
} qn_sampler_options;

qn_status qn_sampler_open(const qn_sampler_options* options, qn_sampler** sampler);
void qn_sampler_close(qn_sampler* sampler);

/* How many of the best logits a step should find for it. Fewer only cost time. */
int32_t qn_sampler_candidates(const qn_sampler* sampler);

/* Shows the penalties tokens that it did not choose itself, such as the prompt. */
qn_status qn_sampler_accept(qn_sampler* sampler, const int32_t* tokens, size_t count);

/* From now on only the tokens whose bits are set may be chosen; with no words, all again. */
qn_status qn_sampler_mask(qn_sampler* sampler, const uint32_t* words, size_t count);

/* Chooses a token from a row of the last step's logits, and accepts it. */
qn_status qn_sample(qn_sampler* sampler, qn_context* context, int32_t row, int32_t* token);

/* Takes the oldest report: the chosen token's log-probability, then those of the best tokens, all
 * before any bias, penalty or filter. Returns their number, up to 1 + n_logprobs; 0 if none waits.
 */
size_t qn_sampler_logprobs(qn_sampler* sampler, qn_token_value* values);

/* ---- Looking inside ---- */

typedef enum {
    QN_INSPECT_OFF,
    QN_INSPECT_PROFILE, /* time every op of the following steps */
    QN_INSPECT_TRACE    /* keep every op's results */
} qn_inspect_mode;

qn_status qn_inspect(qn_context* context, qn_inspect_mode mode);

/* The last step, as JSON that lasts until the context's next call:
 *   builds    graphs built by this context so far
 *   bytes     {device: bytes of state and scratch}
 *   ops       [{name, tier, device, calls, launches, bytes, flops, seconds}]; launches are kernels
 *             on a GPU and barriers on the CPU; seconds need QN_INSPECT_PROFILE
 *   nodes     [{op, device, sources: [tensor], ...tensor}], where a tensor is
 *             {type, ne, contiguous, contiguous_rows, nb, offset}
 *   traced    {name: [tokens, width]}, with QN_INSPECT_TRACE */
qn_status qn_report(qn_context* context, const char** json);

/* Copies a traced result, float32 [tokens][width]. The names are `embedding`, `logits` and `blk.N.`
 * followed by: qkv, z, gates, delta_net (delta layers); q_gate, k, v, q, attention (attention
 * layers); mixed (the residual stream after either); router, shared_gate (with experts); out. */
qn_status qn_trace_read(qn_context* context, const char* name, float* data, size_t count);

/* ---- The delta rule alone, in flash-linear-attention's layout ---- */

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
