#include "model/dialects.h"

#include <ggml-cpu.h>

#include <algorithm>
#include <utility>

#include "base/buffer.h"
#include "base/log.h"
#include "model/draft_file.h"

namespace qn {
namespace {

constexpr size_t kMaxWeightsPerLayer = 24;

using RowList = std::vector<Rows>;

std::string describe(const std::array<int64_t, GGML_MAX_DIMS>& ne) {
    size_t n_dims = ne.size();
    while (n_dims > 1 && ne[n_dims - 1] == 1) --n_dims;
    std::string text;
    for (size_t i = 0; i < n_dims; ++i) text += join(i ? ", " : "[", ne[i]);
    return text + ']';
}

bool is_weight_type(ggml_type type) {
    return type == GGML_TYPE_F32 ||
           (ggml_get_type_traits(type)->to_float && ggml_get_type_traits_cpu(type)->vec_dot);
}

bool is_half(ggml_type type) { return type == GGML_TYPE_F16 || type == GGML_TYPE_BF16; }

Rows whole(const FileTensor* tensor) { return {tensor, 0, tensor->ne[1]}; }

// The same stretch of each of the `n_groups` equal groups of a matrix's rows.
void append_from_groups(RowList& list, const FileTensor* tensor, int n_groups, int first,
                        int count) {
    const int64_t group_rows = tensor->ne[1] / n_groups;
    for (int i = 0; i < n_groups; ++i) list.push_back({tensor, i * group_rows + first, count});
}

std::string block_prefix(const Config& config) { return join("blk.", config.n_layer(), '.'); }

bool has_tensor_under(const GgufFile& file, const std::string& prefix) {
    const auto next = file.tensors().lower_bound(prefix);
    return next != file.tensors().end() && next->first.rfind(prefix, 0) == 0;
}

class Reader {
public:
    Reader(Blueprint& out, const GgufFile& file, const Config& config)
        : out_(out), file_(file), config_(config) {}

    void read_trunk() {
        if (has_prediction_tensors(file_, config_) && !has_tensor_under(file_, "blk.0.")) {
            throw file_.metadata().error(
                "holds only a prediction block. Open the model that it belongs to, with this file "
                "as draft_model (-md).");
        }
        Weights& weights = out_.weights;
        const int n_vocab = rows_of("token_embd.weight", kMaxVocab);
        const FileTensor* embedding = find("token_embd.weight", {config_.n_embd, n_vocab});
        weights.embedding = add({whole(embedding)});
        for (layer_ = 0; layer_ < config_.n_layer(); ++layer_) {
            prefix_ = join("blk.", layer_, '.');
            weights.layers.push_back(layer(config_.is_delta[layer_]));
        }
        prefix_.clear();
        weights.output_norm = norm("output_norm.weight", config_.n_embd);
        weights.output = has("output.weight") ? matrix("output.weight", config_.n_embd, n_vocab)
                                              : add({whole(embedding)});
        report_widened();
    }

    // Of several blocks only the first is read: it can draft any number of tokens.
    void read_prediction_block() {
        if (has_tensor_under(file_, "mtp.") && !has_tensor_under(file_, block_prefix(config_))) {
            throw file_.metadata().error(
                "has its prediction block in Ollama's mtp.* tensors, which are not supported.");
        }
        const Weights& trunk = out_.weights;
        const std::string own = block_prefix(config_) + "nextn.";
        const int n_embd = config_.n_embd;
        PredictionBlock block{};
        predicts_ = true;
        block.embedding = table({own + "embed_tokens", "token_embd"}, trunk.embedding);
        layer_ = config_.n_layer();
        block.embedding_norm = norm(own + "enorm.weight", n_embd);
        block.hidden_norm = norm(own + "hnorm.weight", n_embd);
        block.eh_proj = matrix(own + "eh_proj.weight", 2 * n_embd, n_embd);
        prefix_ = block_prefix(config_);
        block.layer = layer(/*is_delta=*/false);
        prefix_.clear();
        const FileTensor* head_norm = first_of({own + "shared_head_norm", "output_norm"}, {n_embd});
        block.head_norm = !head_norm || head_norm == &source_of(trunk.output_norm.weight)
                              ? trunk.output_norm
                              : norm(head_norm->name, n_embd);
        block.head = table({own + "shared_head_head", "output", "token_embd"}, trunk.output);
        out_.weights.prediction = block;
        report_widened();
    }

private:
    Layer layer(bool is_delta) {
        Layer w;
        if (is_delta) {
            w.mixer = delta();
        } else {
            w.mixer = attention();
        }
        if (config_.n_expert > 0) {
            w.feed_forward = experts();
        } else {
            w.feed_forward = dense();
        }
        return w;
    }

    // The block's embeddings or head. A separate file repeats the trunk's, often in another type,
    // and a second head would take as much memory as the rest of the block.
    Tensor table(const std::vector<std::string>& stems, Tensor trunks) {
        const FileTensor* own = first_of(stems, {trunks->ne[0], trunks->ne[1]});
        const FileTensor& shared = source_of(trunks);
        return !own || own == &shared || repeats(*own, shared) ? trunks : add({whole(own)});
    }

    const FileTensor* first_of(const std::vector<std::string>& stems, Shape shape) const {
        for (const std::string& stem : stems) {
            if (has(stem + ".weight")) return find(stem + ".weight", shape);
        }
        return nullptr;
    }

    const FileTensor& source_of(Tensor weight) const {
        const auto makes_it = [&](const Recipe& recipe) { return recipe.tensor == weight; };
        return *std::find_if(out_.recipes.begin(), out_.recipes.end(), makes_it)->rows[0].from;
    }

    void report_widened() const {
        if (widened_.empty()) return;
        log(QN_LOG_WARNING,
            join("Widened ", widened_.size(), " small 16-bit tensor(s), such as ", widened_[0],
                 ", to F32. `qwen3next-ggml gguf repair` fixes the file for other programs too."));
    }

    DeltaWeights delta() {
        const DeltaHeads& heads = config_.delta;
        DeltaWeights w{};
        w.heads = heads;
        w.norm = norm("attn_norm.weight", config_.n_embd);
        const auto [qkv, z] = delta_input_rows();
        w.qkv = add(qkv);
        w.z = add(z);
        w.gates = add(delta_gate_rows());
        w.conv = floats("ssm_conv1d.weight", {config_.conv_kernel, heads.channels()});
        w.a = floats("ssm_a", {heads.n_value});
        w.dt = floats(has("ssm_dt") ? "ssm_dt" : "ssm_dt.bias", {heads.n_value});
        w.out_norm = norm("ssm_norm.weight", heads.value_dim);
        w.out = matrix("ssm_out.weight", heads.value_width(), config_.n_embd);
        return w;
    }

    // qkv and z.
    std::pair<RowList, RowList> delta_input_rows() {
        const DeltaHeads& heads = config_.delta;
        const int n_embd = config_.n_embd, channels = heads.channels(), width = heads.value_width();
        if (has("attn_qkv_gate.weight")) {
            const FileTensor* both = find("attn_qkv_gate.weight", {n_embd, channels + width});
            return {{{both, 0, channels}}, {{both, channels, width}}};
        }
        if (has("attn_qkv.weight") || !has("ssm_in.weight")) {
            return {{whole(find("attn_qkv.weight", {n_embd, channels}))},
                    {whole(find("attn_gate.weight", {n_embd, width}))}};
        }
        // For each key head: its query, its key, its values, their gates.
        const FileTensor* old = find("ssm_in.weight", {n_embd, channels + width});
        const int key = heads.key_dim, values = heads.group() * heads.value_dim;
        RowList qkv, z;
        append_from_groups(qkv, old, heads.n_key, 0, key);
        append_from_groups(qkv, old, heads.n_key, key, key);
        append_from_groups(qkv, old, heads.n_key, 2 * key, values);
        append_from_groups(z, old, heads.n_key, 2 * key + values, values);
        return {qkv, z};
    }

    RowList delta_gate_rows() {
        const DeltaHeads& heads = config_.delta;
        const Shape one{config_.n_embd, heads.n_value}, both{config_.n_embd, 2 * heads.n_value};
        if (has("ssm_beta_alpha.weight")) return {whole(find("ssm_beta_alpha.weight", both))};
        if (has("ssm_beta.weight") || (heads.tiled && !has("ssm_ba.weight"))) {
            return {whole(find("ssm_beta.weight", one)), whole(find("ssm_alpha.weight", one))};
        }
        // For each key head: its betas, its alphas.
        const FileTensor* mixed = find("ssm_ba.weight", both);
        RowList rows;
        append_from_groups(rows, mixed, heads.n_key, 0, heads.group());
        append_from_groups(rows, mixed, heads.n_key, heads.group(), heads.group());
        return rows;
    }

    AttentionWeights attention() {
        const AttentionHeads& heads = config_.attention;
        const int n_embd = config_.n_embd, q = heads.dim * heads.n_query,
                  kv = heads.dim * heads.n_kv;
        AttentionWeights w{};
        w.heads = heads;
        w.norm = norm("attn_norm.weight", n_embd);
        if (has("attn_qkv.weight")) {
            const FileTensor* all = find("attn_qkv.weight", {n_embd, 2 * q + 2 * kv});
            w.q_gate = add({{all, 0, 2 * q}});
            w.k = add({{all, 2 * q, kv}});
            w.v = add({{all, 2 * q + kv, kv}});
        } else {
            w.q_gate = matrix("attn_q.weight", n_embd, 2 * q);
            w.k = matrix("attn_k.weight", n_embd, kv);
            w.v = matrix("attn_v.weight", n_embd, kv);
        }
        w.q_norm = norm("attn_q_norm.weight", heads.dim);
        w.k_norm = norm("attn_k_norm.weight", heads.dim);
        w.out = matrix("attn_output.weight", q, n_embd);
        return w;
    }

    ExpertWeights experts() {
        ExpertWeights w{};
        w.norm = norm("post_attention_norm.weight", config_.n_embd);
        // A product with quantised weights would round the input enough to flip experts.
        w.router = floats("ffn_gate_inp.weight", {config_.n_embd, config_.n_expert});
        w.shared_gate = floats("ffn_gate_inp_shexp.weight", {config_.n_embd});
        w.n_used = config_.n_expert_used;
        w.shared = mlp("_shexp.weight", config_.shared_width, 1);
        w.routed = mlp("_exps.weight", config_.expert_width, config_.n_expert);
        w.routed_norm = {add({whole(find("post_attention_norm.weight", {config_.n_embd}))}, true),
                         config_.eps};
        std::for_each(out_.recipes.end() - 4, out_.recipes.end(),
                      [](Recipe& r) { r.routed = true; });
        return w;
    }

    DenseWeights dense() {
        return {norm("post_attention_norm.weight", config_.n_embd),
                mlp(".weight", config_.dense_width, 1)};
    }

    Mlp mlp(const std::string& suffix, int width, int count) {
        const int n_embd = config_.n_embd;
        const std::string merged = "ffn_gate_up" + suffix;
        Mlp w{};
        if (has(merged)) {
            if (width == 0) width = ceil_div(rows_of(merged, kMaxWidth), 2);
            const FileTensor* both = find(merged, {n_embd, 2 * width, count});
            w.gate = add({{both, 0, width}});
            w.up = add({{both, width, width}});
        } else {
            if (width == 0) width = rows_of("ffn_gate" + suffix, kMaxWidth);
            w.gate = matrix("ffn_gate" + suffix, n_embd, width, count);
            w.up = matrix("ffn_up" + suffix, n_embd, width, count);
        }
        w.down = matrix("ffn_down" + suffix, width, n_embd, count);
        return w;
    }

    Norm norm(const std::string& name, int width) { return {floats(name, {width}), config_.eps}; }

    Tensor matrix(const std::string& name, int n_in, int n_out, int count = 1) {
        return add({whole(find(name, {n_in, n_out, count}))});
    }

    Tensor floats(const std::string& name, Shape shape) {
        const FileTensor* stored = find(name, shape);
        if (is_half(stored->type)) widened_.push_back(stored->name);
        return add({whole(stored)}, /*as_floats=*/true);
    }

    // Floats take their scales in, and other types keep them beside.
    Tensor add(RowList rows, bool as_floats = false) {
        const FileTensor& first = *rows[0].from;
        const auto scales = std::make_shared<const std::vector<float>>(read_scales(first));
        int64_t n_rows = 0;
        for (Rows& run : rows) {
            const std::vector<float> own = run.from == &first ? *scales : read_scales(*run.from);
            n_rows += run.count;
            as_floats |= run.from != &first && (run.from->type != first.type || own != *scales);
            if (!own.empty()) run.scale = own[0];
        }
        Tensor tensor = ggml_new_tensor_3d(out_.ctx.get(), as_floats ? GGML_TYPE_F32 : first.type,
                                           first.ne[0], n_rows, first.ne[2]);
        if (!as_floats && !scales->empty()) {
            set_scales(tensor, scales->data());
            for (Rows& run : rows) run.scale = 1;
        }
        out_.recipes.push_back(
            {ggml_set_name(tensor, first.name.c_str()), rows, layer_, false, predicts_, scales});
        return tensor;
    }

    // The tensor whose name has `suffix` in place of ".weight", or null.
    const FileTensor* sibling(const FileTensor& weights, const char* suffix) const {
        const size_t stem = weights.name.rfind(".weight");
        return stem == std::string::npos ? nullptr
                                         : file_.find(weights.name.substr(0, stem) + suffix);
    }

    // One for each expert, or none.
    std::vector<float> read_scales(const FileTensor& weights) const {
        const FileTensor* stored = sibling(weights, ".scale");
        if (!stored) return {};
        const decltype(stored->ne) expected{weights.ne[2], 1, 1, 1};
        if (stored->type != GGML_TYPE_F32 || stored->ne != expected) {
            throw file_.metadata().error("has the tensor ", stored->name,
                                         ", which must be F32 in the shape ", describe(expected),
                                         '.');
        }
        std::vector<float> scales(weights.ne[2]);
        stored->shard->read(stored->data, stored->size, reinterpret_cast<char*>(scales.data()));
        return scales;
    }

    bool has(const std::string& name) const { return file_.find(prefix_ + name); }

    const FileTensor& require_tensor(const std::string& name) const {
        const FileTensor* tensor = file_.find(prefix_ + name);
        if (!tensor) throw file_.metadata().error("lacks the tensor ", prefix_, name, '.');
        return *tensor;
    }

    int rows_of(const std::string& name, int most) const {
        const FileTensor& tensor = require_tensor(name);
        if (tensor.ne[1] >= 1 && tensor.ne[1] <= most) return int(tensor.ne[1]);
        throw file_.metadata().error("has the tensor ", tensor.name, " in the absurd shape ",
                                     describe(tensor.ne), '.');
    }

    const FileTensor* find(const std::string& name, Shape shape) const {
        const Metadata& file = file_.metadata();
        const FileTensor& tensor = require_tensor(name);
        const decltype(tensor.ne) expected{shape.n0, shape.n1, shape.n2, shape.n3};
        if (tensor.ne != expected) {
            throw file.error("has the tensor ", tensor.name, " in the shape ", describe(tensor.ne),
                             ", but its keys call for ", describe(expected), '.');
        }
        if (tensor.type == kUnknownType) {
            throw file.error("has the tensor ", tensor.name,
                             " in a type that this release does not know. It comes from another "
                             "version of llama.cpp, or from a fork.");
        }
        if (!is_weight_type(tensor.type)) {
            throw file.error("has the tensor ", tensor.name, " in the type ",
                             ggml_type_name(tensor.type), ", which cannot hold weights.");
        }
        // Ignoring it would give wrong logits without a sign.
        if (const FileTensor* bias = sibling(tensor, ".bias")) {
            throw file.error("has the tensor ", bias->name,
                             ", but biases are not supported. Use another file of the model.");
        }
        return &tensor;
    }

    Blueprint& out_;
    const GgufFile& file_;
    const Config& config_;
    bool predicts_ = false;
    int layer_ = Recipe::kEmbeddingLayer;
    std::string prefix_;
    std::vector<std::string> widened_;
};

}  // namespace

void Blueprint::drop_prediction_block() {
    while (recipes.back().predicts) recipes.pop_back();
    weights.prediction.reset();
}

Blueprint read_blueprint(const GgufFile& file, const Config& config) {
    // The embedding, the output and the prediction block need no more room than two layers.
    Blueprint blueprint{make_context(kMaxWeightsPerLayer * (config.n_layer() + 2)), {}, {}};
    Reader(blueprint, file, config).read_trunk();
    return blueprint;
}

void add_prediction_block(Blueprint& blueprint, const GgufFile& file, const Config& config) {
    try {
        Reader(blueprint, file, config).read_prediction_block();
    } catch (const Error&) {
        blueprint.drop_prediction_block();
        throw;
    }
}

bool has_prediction_tensors(const GgufFile& file, const Config& config) {
    return has_tensor_under(file, block_prefix(config)) || has_tensor_under(file, "mtp.");
}

}  // namespace qn
