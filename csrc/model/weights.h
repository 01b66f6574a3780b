// A model's weights, in one layout whatever the file's dialect.
//
// A matrix is [n_in, n_out] in any weight type, with rows back to back. Matrices of one op may
// differ in type. Vectors are float32. On a GPU every weight starts on a 128-byte boundary; on the
// CPU it lies where the file has it, so assume no alignment.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <variant>
#include <vector>

#include "base/tensor.h"

namespace qn {

// Matrices that lie back to back may be read as one, up to this size. Metal cuts a large mapping
// into overlapping buffers, and one of those must hold it.
inline constexpr size_t kMaxMergedBytes = 64 << 20;

// What a file says that a matrix's values must be multiplied by: a float in RAM for each expert, or
// null. A leaf has no other use for its op's parameters.
inline const float* scales_of(const ggml_tensor* matrix) {
    const float* scales;
    std::memcpy(&scales, matrix->op_params, sizeof scales);
    return scales;
}

inline Tensor set_scales(Tensor matrix, const float* scales) {
    std::memcpy(matrix->op_params, &scales, sizeof scales);
    return matrix;
}

inline float scale_of(const ggml_tensor* matrix, int expert = 0) {
    return scales_of(matrix) ? scales_of(matrix)[expert] : 1;
}

// y = x / sqrt(mean(x^2) + eps) * weight
struct Norm {
    Tensor weight;
    float eps;
};

struct DeltaHeads {
    int n_key, n_value;  // n_key divides n_value
    int key_dim, value_dim;
    bool tiled;  // how value heads pair with key heads: see key_head()

    constexpr int group() const { return n_value / n_key; }
    constexpr int key_head(int value) const { return tiled ? value % n_key : value / group(); }
    // The i-th of the group() value heads that read `key`.
    constexpr int value_head(int key, int i) const {
        return tiled ? i * n_key + key : key * group() + i;
    }
    constexpr int key_width() const { return n_key * key_dim; }
    constexpr int value_width() const { return n_value * value_dim; }
    constexpr int channels() const { return 2 * key_width() + value_width(); }
};

struct DeltaWeights {
    DeltaHeads heads;
    Norm norm;
    Tensor qkv;     // [n_embd, channels]: all queries, then all keys, then all values
    Tensor z;       // [n_embd, value_width]
    Tensor gates;   // [n_embd, 2 n_value]: all betas, then all alphas
    Tensor conv;    // float32 [kernel, channels], oldest tap first; kernel >= 2
    Tensor a;       // [n_value], holds -exp(A_log)
    Tensor dt;      // [n_value]
    Norm out_norm;  // [value_dim]; its eps serves the L2 norm too
    Tensor out;     // [value_width, n_embd]
};

// How a file stretches RoPE beyond the trained context.
struct RopeScaling {
    float factor = 1;
    bool yarn = false;  // else linear
    int original_context = 0;
    float attention_factor = 1;

    constexpr bool active() const { return factor != 1 || attention_factor != 1; }
};

struct AttentionHeads {
    int n_query, n_kv;  // query head h reads KV head h / (n_query / n_kv)
    int dim;
    int rope_dim;  // even; NEOX pairs (i, i + rope_dim / 2), turned by pos * base^(-2i / rope_dim)
    float rope_base;
    RopeScaling rope_scaling{};
};

struct AttentionWeights {
    AttentionHeads heads;
    Norm norm;
    Tensor q_gate;        // [n_embd, 2 dim n_query]: for each head its query, then its gate
    Tensor k, v;          // [n_embd, dim n_kv]
    Norm q_norm, k_norm;  // [dim]
    Tensor out;           // [dim n_query, n_embd]
};

// down (silu(gate x) * up x). Routed experts have a third dimension, the expert, whose stride nb[2]
// may exceed a matrix's size.
struct Mlp {
    Tensor gate, up;  // [n_embd, width]
    Tensor down;      // [width, n_embd]
};

struct ExpertWeights {
    Norm norm;
    Tensor router;       // [n_embd, n_expert]
    Tensor shared_gate;  // float32 [n_embd, 1]
    int n_used;
    Mlp routed;
    Mlp shared;
    Norm routed_norm;                // `norm` again, beside the routed experts wherever they are
    Tensor narrow_router = nullptr;  // the router's very values as BF16, in RAM
};

struct DenseWeights {
    Norm norm;
    Mlp mlp;
};

struct Layer {
    std::variant<DeltaWeights, AttentionWeights> mixer;
    std::variant<ExpertWeights, DenseWeights> feed_forward;
};

// Guesses token p + 1 from token p and the trunk's hidden state h[p - 1], taken after its output
// norm:
//   u = layer(eh_proj concat(embedding_norm(embedding[token]), hidden_norm(h)))
//   logits = head head_norm(u)
// It lies on the output's device, but for the embedding, and for routed experts that follow the
// last layer's into RAM. `embedding`, `head_norm` and `head` may be the trunk's very tensors.
struct PredictionBlock {
    Tensor embedding;  // [n_embd, n_vocab], always in RAM
    Norm embedding_norm, hidden_norm;
    Tensor eh_proj;  // [2 n_embd, n_embd]
    Layer layer;     // attention, with the trunk's heads and a KV cache of its own
    Norm head_norm;
    Tensor head;  // [n_embd, n_vocab]
};

struct Weights {
    Tensor embedding;  // [n_embd, n_vocab], always in RAM
    std::vector<Layer> layers;
    Norm output_norm;
    Tensor output;  // [n_embd, n_vocab]
    std::optional<PredictionBlock> prediction;

    // The feed-forwards with experts, the prediction block's last.
    std::vector<const ExpertWeights*> sparse_layers() const {
        std::vector<const ExpertWeights*> found;
        const auto add = [&](const Layer& layer) {
            if (const auto* w = std::get_if<ExpertWeights>(&layer.feed_forward)) found.push_back(w);
        };
        for (const Layer& layer : layers) add(layer);
        if (prediction) add(prediction->layer);
        return found;
    }
};

}  // namespace qn
