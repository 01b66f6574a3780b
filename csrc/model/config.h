// A model's sizes, from its file's keys.
#pragma once

#include <string>
#include <vector>

#include "model/gguf_file.h"
#include "model/weights.h"
#include "qwen3next.h"

namespace qn {

// Limits on what a file may ask for. Any real model is far below, and products of two fit an int.
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxHeads = 1 << 10;
inline constexpr int kMaxHeadDim = 1 << 10;
inline constexpr int kMaxVocab = 1 << 24;

struct Config {
    std::string architecture;
    int n_embd;
    int n_ctx_train;
    float eps;
    std::vector<bool> is_delta;  // for each layer of the main pass

    DeltaHeads delta;
    int conv_kernel;
    AttentionHeads attention;

    int n_expert, n_expert_used;  // 0 in a dense model
    // 0 where the file leaves it to the tensors' shapes.
    int expert_width, shared_width, dense_width;

    int n_layer() const { return int(is_delta.size()); }
};

Config read_config(const GgufFile& file, const qn_rope_overrides& rope = {});

}  // namespace qn
