/* The C interface of qwen3next-ggml. Python reads its declarations from this file.
 *
 * A call that can fail returns a status and leaves the reason in qn_last_error(). No call aborts on
 * bad input. A model may be shared by threads; every other handle serves one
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
    QN_DEVICE_ERROR,
    QN_OUT_OF_MEMORY, /* on a device or the host; the call has changed nothing */
    QN_OUT_OF_RAM,    /* the same, where parking sequences is known not to help */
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

/* What fitting and splitting leave room for: one sequence, and its steps. */
typedef struct {
    int32_t n_ctx;     /* tokens in the sequence */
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
     * A device named twice takes two shares. */
    const char* devices;
    const float* tensor_split; /* each device's share of the layers; none: by free memory */
    int32_t n_tensor_split;
    qn_kernels kernels;
    int32_t n_gpu_layers; /* the last this many layers leave the CPU; negative: all */
    int32_t n_cpu_moe;    /* the first this many layers' experts stay in RAM; negative: fit */
    /* Of the GPUs' cache of the experts in RAM. Negative: their spare memory if n_cpu_moe is
     * negative too, and otherwise none. */
    int64_t moe_cache_bytes;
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
    int32_t n_ctx_fit;         /* the longest sequence that the GPUs have room for */
    int32_t n_gpu_layers;      /* resolved */
    int32_t n_cpu_moe;         /* resolved */
    bool has_prediction_block; /* one was loaded */
    bool has_tokenizer;
    int32_t bos_token; /* -1 if none */
    int32_t eos_token; /* -1 if none */
    bool add_bos;
    uint64_t n_params;
    uint64_t weight_bytes;
    uint64_t expert_bytes;           /* those of routed experts among them */
    uint64_t moe_cache_bytes;        /* as loaded; it gives way to sequences and steps */
    uint64_t weight_bytes_per_token; /* read by one decode step */
    uint64_t expert_bytes_per_token; /* those of routed experts among them */
    uint64_t draft_bytes;            /* read by the prediction block for one draft */
    uint64_t kv_bytes_per_token;     /* in the types that fitting assumed */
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

/* ---- Contexts: a model's sequences, and the means to advance them ---- */

typedef struct qn_context qn_context;

/* Sequences take memory from the devices as they grow, up to `pool_bytes` in all. Of RAM they take
 * up to `ram_bytes`, whether the CPU uses it or they are parked there. */
qn_status qn_context_open(const qn_model* model, int32_t n_threads, uint64_t pool_bytes,
                          uint64_t ram_bytes, qn_context** context);
void qn_context_close(qn_context* context);

/* It lasts until it or its context is closed. */
typedef int64_t qn_sequence;

qn_status qn_sequence_open(qn_context* context, qn_kv_type type_k, qn_kv_type type_v,
                           qn_sequence* sequence);

/* A copy, which shares the source's KV cache. With `parked` it is made in RAM. */
qn_status qn_sequence_fork(qn_context* context, qn_sequence source, bool parked,
                           qn_sequence* sequence);
void qn_sequence_close(qn_context* context, qn_sequence sequence);

qn_status qn_sequence_length(qn_context* context, qn_sequence sequence, int32_t* length);

/* Brings it to the devices, with room for more tokens. A step does the same for its spans. */
qn_status qn_sequence_reserve(qn_context* context, qn_sequence sequence, int32_t n_tokens);

/* Moves it to RAM, but for the KV cache that it shares with sequences on the devices. */
qn_status qn_sequence_park(qn_context* context, qn_sequence sequence);

typedef struct {
    uint64_t device_bytes;
    uint64_t parked_bytes;
} qn_usage;

/* What these sequences hold together; with NULL, all of them. */
qn_status qn_context_usage(qn_context* context, const qn_sequence* sequences, size_t count,
                           qn_usage* usage);

/* The parts of a sequence, in the same form on every device. */
typedef enum {
    /* state_bytes of float32. For each delta layer: the conv state [kernel - 1][channels], then the
     * recurrent state [value head][Dv][Dk]. */
    QN_PART_STATE,
    /* For each attention layer: `count` rows of keys from token `first` on, then of values. */
    QN_PART_KV,
    /* With a prediction block, and otherwise empty: its own rows, as above, and the trunk's last
     * hidden state in float32. */
    QN_PART_PREDICTION_KV,
    QN_PART_HIDDEN
} qn_part;

/* Of a part; of one token's, for the rows. */
qn_status qn_sequence_part_bytes(qn_context* context, qn_sequence sequence, qn_part part,
                                 size_t* size);
qn_status qn_sequence_read(qn_context* context, qn_sequence sequence, qn_part part, int32_t first,
                           int32_t count, void* data, size_t size);

/* These two restore a sequence: new rows are zeros, and the caller vouches for the state. Rows must
 * be written before it is forked. */
qn_status qn_sequence_resize(qn_context* context, qn_sequence sequence, int32_t length);
qn_status qn_sequence_write(qn_context* context, qn_sequence sequence, qn_part part, int32_t first,
                            int32_t count, const void* data, size_t size);

/* ---- Steps ---- */

#define QN_MAX_DRAFTS 7

typedef struct qn_sampler qn_sampler;

typedef enum { QN_LOGITS_NONE, QN_LOGITS_LAST, QN_LOGITS_ALL } qn_logits_mode;

/* Tokens to append to a sequence. */
typedef struct {
    qn_sequence sequence;
    int32_t n_tokens;
    qn_logits_mode logits;
    qn_sampler* sampler; /* that will choose from them, or NULL */
    bool samples;        /* whether the step has it choose at once */
    /* All tokens but the first are drafts. Each gets a row of logits, and may yet be taken back. */
    bool is_tentative;
    int32_t n_predicted; /* drafts that the prediction block adds to a lone token */
    int32_t n_imposed;   /* for benchmarks, how many drafts count as right; otherwise -1 */
    /* Unless 0, the block need only choose among this many of the first tokens. */
    int32_t n_draft_vocab;
} qn_span;

typedef struct {
    bool evaluated;    /* set once the sequence has advanced */
    int32_t first_row; /* of its logits */
    /* The token after the span's first, and one more for each draft that had guessed the last.
     * The sequence keeps those drafts alone. */
    int32_t n_sampled;
    bool failed; /* qn_sample on the next row says why */
    int32_t sampled[8];
    int32_t drafts[QN_MAX_DRAFTS];
    /* How often the whole step asked the expert cache, and found the expert there. */
    int32_t n_expert_uses;
    int32_t n_expert_hits;
} qn_span_result;

/* One pass over the weights for all spans, whose `tokens` lie one after the other. It returns when
 * the devices have finished. A refused step changes nothing; if a device fails during one, its
 * sequences are emptied. */
qn_status qn_eval(qn_context* context, const qn_span* spans, size_t n_spans, const int32_t* tokens,
                  qn_span_result* results);

/* Takes back all but the first tokens of a tentative span, before any other use of its sequence. */
qn_status qn_sequence_keep(qn_context* context, qn_sequence sequence, int32_t n_tokens);

/* Leaves one row: the prediction block's logits for what would follow `token` in the sequence. */
qn_status qn_predict(qn_context* context, qn_sequence sequence, int32_t token);

/* Copies rows of the last step's logits, [rows][n_vocab]. They last until the context's next step,
 * or the next use of a sequence that had a tentative span. */
qn_status qn_logits(qn_context* context, int32_t first_row, float* logits, size_t count);

/* A row of them where it lies in RAM. From a GPU, the first call may fetch all rows. */
qn_status qn_logits_row(qn_context* context, int32_t row, const float** logits);

/* ---- Sampling ---- */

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

/* END DECLARATIONS */

#ifdef __GNUC__
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
