// Models and their text.

#include <algorithm>

#include "api/handles.h"
#include "base/log.h"

using namespace qn;

namespace {

const Tokenizer& tokenizer_of(const qn_model* model) {
    const LoadedModel& loaded = *model->loaded;
    if (loaded.tokenizer) return *loaded.tokenizer;
    throw loaded.file.metadata().error("has no tokenizer, so it can only evaluate token ids.");
}

}  // namespace

LoadedModel::LoadedModel(const char* path, const qn_model_options& options)
    : file(path),
      draft_file(options.load_draft && options.draft_path
                     ? std::make_unique<GgufFile>(options.draft_path)
                     : nullptr),
      model(file, draft_file.get(), options, Engine::can_cache),
      experts(model, options),
      room(options.context) {
    const Metadata& header = file.metadata();
    if (Tokenizer::is_in(header)) tokenizer.emplace(header, model.n_vocab());
    for (const std::string& key : header.keys()) {
        if (const auto text = header.display(key)) metadata[key] = *text;
    }
    std::vector<const Device*> devices = model.devices();
    if (devices.size() > 1) devices.pop_back();
    for (const Device* device : devices)
        device_names += (device_names.empty() ? "" : ",") + device->name;
}

qn_status qn_model_open(const char* path, const qn_model_options* options, qn_model** model) {
    return guarded([&] {
        local_devices();         // starts ggml
        capture_library_logs();  // each time, since importing llama_cpp replaces the callback
        *model = new qn_model{std::make_shared<LoadedModel>(path, *options)};
    });
}

void qn_model_close(qn_model* model) { delete model; }

void qn_model_describe(const qn_model* handle, qn_model_info* info) {
    const LoadedModel& loaded = *handle->loaded;
    const Model& model = loaded.model;
    const auto& layers = model.placement().layers;
    *info = {};
    info->architecture = model.config().architecture.c_str();
    info->devices = loaded.device_names.c_str();
    info->n_vocab = model.n_vocab();
    info->n_layer = model.config().n_layer();
    info->n_embd = model.config().n_embd;
    info->n_ctx_train = model.config().n_ctx_train;
    info->n_gpu_layers =
        int32_t(layers.size() - std::count(layers.begin(), layers.end(), &cpu_device()));
    info->n_cpu_moe = info->n_gpu_layers > 0 ? model.placement().n_cpu_moe : 0;
    info->has_prediction_block = model.weights().prediction.has_value();
    info->has_tokenizer = loaded.tokenizer.has_value();
    info->bos_token = loaded.tokenizer ? loaded.tokenizer->bos() : -1;
    info->eos_token = loaded.tokenizer ? loaded.tokenizer->eos() : -1;
    info->add_bos = loaded.tokenizer && loaded.tokenizer->adds_bos();
    for (const auto& [name, tensor] : loaded.file.tensors()) {
        info->n_params += tensor.ne[0] * tensor.ne[1] * tensor.ne[2] * tensor.ne[3];
        info->weight_bytes += tensor.size;
    }
    const Model::Reads reads = model.bytes_per_token();
    info->weight_bytes_per_token = reads.weights;
    info->expert_bytes_per_token = reads.experts;
    info->expert_bytes = reads.all_experts;
    info->draft_bytes = reads.draft;
    const auto& is_delta = model.config().is_delta;
    const auto n_caches =
        std::count(is_delta.begin(), is_delta.end(), false) + info->has_prediction_block;
    info->kv_bytes_per_token = uint64_t(
        double(n_caches) * kv_bytes(model.config(), loaded.room.type_k, loaded.room.type_v));
    info->n_ctx_fit = model.placement().n_ctx_fit;
    info->moe_cache_bytes = loaded.experts.initial_bytes();
    info->state_bytes = model.state_bytes();
}

const char* qn_model_metadata(const qn_model* model, const char* key) {
    const auto& metadata = model->loaded->metadata;
    const auto found = metadata.find(key);
    return found == metadata.end() ? nullptr : found->second.c_str();
}

qn_status qn_model_fingerprints(const qn_model* model, qn_fingerprints* fingerprints) {
    return guarded([&] { *fingerprints = model->loaded->model.fingerprints(); });
}

qn_status qn_tokenize(const qn_model* model, const char* text, size_t length, bool parse_special,
                      int32_t* tokens, size_t capacity, size_t* n_tokens) {
    return guarded([&] {
        const std::vector<int32_t> found =
            tokenizer_of(model).tokenize({text, length}, parse_special);
        *n_tokens = found.size();
        if (found.size() <= capacity) std::copy(found.begin(), found.end(), tokens);
    });
}

qn_status qn_token_describe(const qn_model* model, int32_t token, qn_token_info* info) {
    return guarded([&] {
        model->loaded->model.check_token(token);
        *info = tokenizer_of(model).describe(token);
    });
}
