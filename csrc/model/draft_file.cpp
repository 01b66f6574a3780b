#include "model/draft_file.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "model/recipe.h"

namespace qn {
namespace {

int64_t vocabulary_size(const GgufFile& file, const GgufFile& fallback) {
    const FileTensor* table = file.find("token_embd.weight");
    if (!table) table = fallback.find("token_embd.weight");
    return table ? table->ne[1] : 0;
}

// A bound on the relative error of storing weights in `type`: about twice what is measured.
double rounding(ggml_type type) {
    const double bits = 8.0 * double(ggml_type_size(type)) / double(ggml_blck_size(type));
    return std::exp2(2 - std::min(bits, 10.0));
}

}  // namespace

void require_same_model(const GgufFile& draft, const GgufFile& model) {
    const auto same = [&](const std::string& what, const auto& theirs, const auto& ours) {
        if (theirs == ours) return;
        throw draft.metadata().error("belongs to another model: its ", what, " is ", theirs,
                                     ", and that of ", model.metadata().path(), " is ", ours,
                                     ". Use the mtp-*.gguf that was published with the model.");
    };
    qn_rope_overrides unscaled{};  // the block follows the model's scaling, whatever its file says
    unscaled.scaling = QN_ROPE_NONE;
    const Config a = read_config(draft, unscaled), b = read_config(model, unscaled);
    same("architecture", a.architecture, b.architecture);
    same("width", a.n_embd, b.n_embd);
    same("number of layers", a.n_layer(), b.n_layer());
    same("number of query heads", a.attention.n_query, b.attention.n_query);
    same("number of KV heads", a.attention.n_kv, b.attention.n_kv);
    same("head width", a.attention.dim, b.attention.dim);
    same("RoPE width", a.attention.rope_dim, b.attention.rope_dim);
    same("number of experts", a.n_expert, b.n_expert);
    same("number of experts in use", a.n_expert_used, b.n_expert_used);
    same("vocabulary's size", vocabulary_size(draft, model), vocabulary_size(model, draft));

    // Fine-tunes respell spare and control tokens, which costs drafts nothing.
    const std::vector<const char*> theirs = draft.metadata().texts("tokenizer.ggml.tokens"),
                                   ours = model.metadata().texts("tokenizer.ggml.tokens");
    const size_t count = std::min(theirs.size(), ours.size());
    for (size_t id = 0, n_different = 0; id < count; ++id) {
        if (std::strcmp(theirs[id], ours[id]) == 0 || ++n_different <= count / 100) continue;
        same(join("token ", id), join('\'', theirs[id], '\''), join('\'', ours[id], '\''));
    }
}

bool repeats(const FileTensor& a, const FileTensor& b) {
    constexpr int64_t kRows = 64;
    const int64_t width = a.ne[0];
    std::vector<float> x(width), y(width);
    double difference = 0, size = 0;
    for (int64_t i = 0; i < kRows; ++i) {
        const int64_t at = i * (a.ne[1] - 1) / (kRows - 1);
        dequantize(a.type, a.data + at * a.row_bytes(), x.data(), width);
        dequantize(b.type, b.data + at * b.row_bytes(), y.data(), width);
        for (int64_t j = 0; j < width; ++j) {
            difference += (x[j] - y[j]) * (x[j] - y[j]);
            size += x[j] * x[j];
        }
    }
    const double tolerance = std::min(0.5, rounding(a.type) + rounding(b.type));
    return difference <= tolerance * tolerance * size;
}

}  // namespace qn
