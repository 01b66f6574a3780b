#include "model/config.h"

#include <algorithm>
#include <climits>

namespace qn {
namespace {

constexpr int kMaxLayers = 512;
constexpr int kMaxExperts = 1 << 14;
constexpr int kMaxExpertsUsed = 256;
constexpr int kMaxConvKernel = 64;

// The keys under an architecture's prefix.
class Keys {
public:
    Keys(const Metadata& metadata, const std::string& architecture)
        : file(metadata), prefix_(architecture + '.') {}

    std::string operator()(const char* key) const { return prefix_ + key; }

    int integer(const char* key, int least, int most, std::optional<int> fallback = {}) const {
        return file.integer((*this)(key), least, most, fallback);
    }

    float positive(const char* key, std::optional<float> fallback = {}) const {
        const std::optional<double> value = file.number((*this)(key));
        if (!value && fallback) return *fallback;
        if (!value) throw file.error("lacks the key ", (*this)(key), '.');
        if (*value < 1e-30 || *value > 1e30) {
            throw file.error("has ", (*this)(key), " = ", *value, ", which must be positive.");
        }
        return float(*value);
    }

    // Some writers list a size layer by layer, with 0 where it does not apply.
    int largest(const char* key, int least, int most, std::optional<int> fallback = {}) const {
        const std::vector<double> values = file.numbers((*this)(key));
        if (values.size() <= 1) return integer(key, least, most, fallback);
        const double value = *std::max_element(values.begin(), values.end());
        if (!(value >= least && value <= most)) {
            throw file.error("has ", value, " in ", (*this)(key), ", which must be from ", least,
                             " to ", most, '.');
        }
        return int(value);
    }

    void require_divides(const char* key, int divisor, const char* other, int multiple) const {
        if (multiple % divisor == 0) return;
        throw file.error("has ", (*this)(other), " = ", multiple, ", which is no multiple of ",
                         (*this)(key), " = ", divisor, '.');
    }

    const Metadata& file;

private:
    std::string prefix_;
};

// The layers of the main pass, which leave out the prediction blocks.
size_t read_layer_count(const Keys& keys, const GgufFile& file, int interval) {
    const int n_block = keys.integer("block_count", 1, kMaxLayers);
    const int n_main = n_block - keys.integer("nextn_predict_layers", 0, n_block - 1, 0);
    // Some files declare a prediction block that they neither have nor count. Their last blocks
    // are ordinary ones, which complete a round of layer kinds.
    const bool predicts =
        std::any_of(file.tensors().begin(), file.tensors().end(),
                    [](auto& named) { return named.first.find(".nextn.") != std::string::npos; });
    const bool uncounted = !predicts && n_block % interval == 0 && n_main % interval != 0 &&
                           file.find(join("blk.", n_block - 1, ".attn_norm.weight"));
    return uncounted ? n_block : n_main;
}

std::vector<bool> read_layer_kinds(const Keys& keys, const GgufFile& file) {
    const int interval = keys.integer("full_attention_interval", 1, INT_MAX, 4);
    const size_t n_layer = read_layer_count(keys, file, interval);
    const std::vector<double> recurrent = keys.file.numbers(keys("attention.recurrent_layers"));
    if (!recurrent.empty() && recurrent.size() < n_layer) {
        throw keys.file.error("has ", recurrent.size(), " entries in ",
                              keys("attention.recurrent_layers"), " for ", n_layer, " layers.");
    }
    // Ollama marks the recurrent layers by giving them no KV heads.
    const std::vector<double> n_kv = keys.file.numbers(keys("attention.head_count_kv"));
    const bool marked =
        n_kv.size() >= n_layer && std::count(n_kv.begin(), n_kv.begin() + n_layer, 0) > 0;
    std::vector<bool> is_delta(n_layer);
    for (size_t i = 0; i < n_layer; ++i) {
        is_delta[i] = !recurrent.empty() ? recurrent[i] != 0
                      : marked           ? n_kv[i] == 0
                                         : (i + 1) % interval != 0;
    }
    return is_delta;
}

DeltaHeads read_delta_heads(const Keys& keys, bool usually_tiled) {
    DeltaHeads heads{};
    heads.n_key = keys.integer("ssm.group_count", 1, kMaxHeads);
    heads.n_value = keys.integer("ssm.time_step_rank", 1, kMaxHeads);
    heads.key_dim = keys.integer("ssm.state_size", 1, kMaxHeadDim);
    const int value_width = keys.integer("ssm.inner_size", 1, heads.n_value * kMaxHeadDim);
    keys.require_divides("ssm.group_count", heads.n_key, "ssm.time_step_rank", heads.n_value);
    keys.require_divides("ssm.time_step_rank", heads.n_value, "ssm.inner_size", value_width);
    heads.value_dim = value_width / heads.n_value;
    // Ollama records the order of the value heads; llama.cpp goes by the architecture.
    heads.tiled = keys.file.number(keys("ssm.v_head_reordered")).value_or(usually_tiled) != 0;
    return heads;
}

std::string read_rope_kind(const Keys& keys, const qn_rope_overrides& given) {
    switch (given.scaling) {
        case QN_ROPE_NONE:
            return "none";
        case QN_ROPE_LINEAR:
            return "linear";
        case QN_ROPE_YARN:
            return "yarn";
        case QN_ROPE_FILE:
            break;
    }
    const std::string kind = keys.file.text(keys("rope.scaling.type")).value_or("linear");
    return kind == "none" && given.factor > 0 ? "linear" : kind;
}

RopeScaling read_rope_scaling(const Keys& keys, int n_ctx_train, const qn_rope_overrides& given) {
    const std::string kind = read_rope_kind(keys, given);
    if (kind == "none") return {};
    if (given.factor <= 0 && keys.file.number(keys("rope.scaling.factor")).value_or(0) == 0)
        return {};
    if (kind != "linear" && kind != "yarn") {
        throw keys.file.error("scales RoPE by '", kind,
                              "', but only linear and yarn are supported.");
    }
    const int original_context =
        given.original_context > 0
            ? given.original_context
            : keys.integer("rope.scaling.original_context_length", 1, INT_MAX, n_ctx_train);
    return {given.factor > 0 ? given.factor : keys.positive("rope.scaling.factor"), kind == "yarn",
            original_context, keys.positive("rope.scaling.attn_factor", 1)};
}

AttentionHeads read_attention_heads(const Keys& keys, const Config& config,
                                    const qn_rope_overrides& rope) {
    AttentionHeads heads{};
    heads.n_query = keys.largest("attention.head_count", 1, kMaxHeads);
    heads.n_kv = keys.largest("attention.head_count_kv", 1, kMaxHeads, heads.n_query);
    keys.require_divides("attention.head_count_kv", heads.n_kv, "attention.head_count",
                         heads.n_query);
    heads.dim = keys.integer("attention.key_length", 2, kMaxHeadDim,
                             std::clamp(config.n_embd / heads.n_query, 2, kMaxHeadDim));
    keys.integer("attention.value_length", heads.dim, heads.dim, heads.dim);
    heads.rope_dim = keys.integer("rope.dimension_count", 2, heads.dim, heads.dim);
    if (heads.dim % 2 != 0 || heads.rope_dim % 2 != 0) {
        throw keys.file.error("has an odd ", keys("attention.key_length"), " or ",
                              keys("rope.dimension_count"), ", but RoPE turns pairs.");
    }
    // On text all of M-RoPE's sections see the same position, so they need not be read.
    heads.rope_base = rope.base > 0 ? rope.base : keys.positive("rope.freq_base", 10000);
    heads.rope_scaling = read_rope_scaling(keys, config.n_ctx_train, rope);
    return heads;
}

}  // namespace

Config read_config(const GgufFile& file, const qn_rope_overrides& rope) {
    const Metadata& metadata = file.metadata();
    Config config{};
    const std::string name = metadata.text("general.architecture").value_or("");
    if (name != "qwen3next" && name != "qwen35moe" && name != "qwen35") {
        throw metadata.error("has the architecture '", name,
                             "', but this engine runs qwen3next, qwen35moe and qwen35.");
    }
    for (const std::string& key : metadata.keys()) {
        if (key.rfind("prism.hadamard.", 0) != 0) continue;
        throw metadata.error("needs a Hadamard transform (", key, "), which is not supported.");
    }
    const Keys keys(metadata, name);
    config.architecture = name;
    config.n_embd = keys.integer("embedding_length", 1, kMaxWidth);
    config.n_ctx_train = keys.integer("context_length", 1, INT_MAX);
    config.eps = keys.positive("attention.layer_norm_rms_epsilon");
    config.is_delta = read_layer_kinds(keys, file);
    config.delta = read_delta_heads(keys, /*usually_tiled=*/name != "qwen3next");
    config.conv_kernel = keys.integer("ssm.conv_kernel", 2, kMaxConvKernel);
    config.attention = read_attention_heads(keys, config, rope);
    if (name == "qwen35") {
        config.dense_width = keys.largest("feed_forward_length", 0, kMaxWidth, 0);
        return config;
    }
    if (metadata.number(keys("norm_top_k_prob")) == 0.0) {
        throw metadata.error("leaves its chosen experts' weights unnormalised (",
                             keys("norm_top_k_prob"), "), which is not supported.");
    }
    config.n_expert = keys.integer("expert_count", 1, kMaxExperts);
    config.n_expert_used =
        keys.largest("expert_used_count", 1, std::min(config.n_expert, kMaxExpertsUsed));
    config.expert_width = keys.largest("expert_feed_forward_length", 0, kMaxWidth, 0);
    config.shared_width = keys.largest("expert_shared_feed_forward_length", 0, kMaxWidth, 0);
    return config;
}

}  // namespace qn
