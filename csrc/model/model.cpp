#include "model/model.h"

#include <algorithm>

#include "base/log.h"
#include "base/parallel.h"
#include "base/rpc.h"
#include "model/draft_file.h"

namespace qn {
namespace {

// Drafts only save time, so a block that nobody asked for by name never stops a model.
void go_without_prediction_block(const std::string& reason) {
    log(QN_LOG_WARNING, "Going without the prediction block, so decoding is slower: " + reason);
}

Blueprint read_weights(const GgufFile& file, const GgufFile* draft, const Config& config,
                       const qn_model_options& options) {
    Blueprint blueprint = read_blueprint(file, config);
    if (draft) {
        require_same_model(*draft, file);
        if (!has_prediction_tensors(*draft, config)) {
            throw draft->metadata().error(
                "has no prediction block. Only the model's mtp-*.gguf can draft for it.");
        }
        add_prediction_block(blueprint, *draft, config);
    } else if (options.load_draft && has_prediction_tensors(file, config)) {
        try {
            add_prediction_block(blueprint, file, config);
        } catch (const Error& error) {
            go_without_prediction_block(error.what());
        }
    }
    return blueprint;
}

Placement place_weights(Blueprint& blueprint, bool needs_block, const Config& config,
                        const std::vector<Device>& devices, const qn_model_options& options,
                        CanCache can_cache) {
    bool may_cache = options.moe_cache_bytes != 0 && options.kernels == QN_KERNELS_AUTO;
    for (const ExpertWeights* w : blueprint.weights.sparse_layers()) {
        for (const Device& device : devices) may_cache &= device.is_cpu() || can_cache(device, *w);
    }
    try {
        return place(config, blueprint.recipes, devices, options, may_cache);
    } catch (const Error&) {
        if (needs_block || !blueprint.weights.prediction) throw;
    }
    blueprint.drop_prediction_block();
    Placement placement = place(config, blueprint.recipes, devices, options, may_cache);
    go_without_prediction_block("the model fits the GPU only without it.");
    return placement;
}

void look_up(Tensor table, const int32_t* tokens, int count, float* out, int n_threads) {
    constexpr int kTokensPerTask = 128;  // about as long as starting a thread takes
    parallel_for(ceil_div(count, kTokensPerTask), n_threads, [&](size_t task, int) {
        const int first = int(task) * kTokensPerTask,
                  last = std::min(count, first + kTokensPerTask);
        for (int i = first; i < last; ++i) {
            dequantize(table->type, row<char>(table, tokens[i]), out + i * table->ne[0],
                       table->ne[0]);
            for (int64_t j = 0; scales_of(table) && j < table->ne[0]; ++j)
                out[i * table->ne[0] + j] *= scale_of(table);
        }
    });
}

}  // namespace

void report_progress(const qn_model_options& options, uint64_t done, uint64_t total) {
    if (options.progress && !options.progress(done, total, options.user))
        throw Error(QN_CANCELLED, "Loading was cancelled.");
}

Model::Model(const GgufFile& file, const GgufFile* draft, const qn_model_options& options,
             CanCache can_cache)
    : config_(read_config(file, options.rope)),
      blueprint_(read_weights(file, draft, config_, options)),
      kernels_(options.kernels),
      chosen_(find_devices(options.devices ? options.devices : "auto")),
      placement_(place_weights(blueprint_, draft != nullptr, config_, chosen_, options, can_cache)),
      fingerprinter_(config_, blueprint_.recipes),
      memory_(blueprint_.recipes, placement_, std::max(1, options.context.n_threads),
              [&](uint64_t done, uint64_t total) {
                  check_servers();
                  report_progress(options, done, total);
              }),
      narrow_routers_(blueprint_, placement_, kernels_),
      watch_(memory_.mapped_files(), fingerprinter_) {
    if (options.moe_cache_bytes > 0 && !placement_.caches_experts && placement_.n_cpu_moe > 0 &&
        !placement_.layers.back()->is_cpu()) {
        log(QN_LOG_WARNING,
            "Going without an expert cache: it needs tuned CUDA kernels for the experts' types.");
    }
    // Files that were copied whole are of no concern after this.
    FileWatch(files_of(blueprint_.recipes), fingerprinter_).check();
    // Uploads have no reply, but a question has.
    for (const Device& device : chosen_) {
        if (device.connection) device.free_bytes();
    }
    check_servers();
    for (const Recipe& recipe : blueprint_.recipes) {
        weight_devices_[recipe.tensor] = &placement_.device_of(recipe);
    }
}

std::vector<const Device*> Model::devices() const {
    std::vector<const Device*> devices;
    for (const Device* device : placement_.layers) {
        if (!device->is_cpu() && (devices.empty() || devices.back() != device)) {
            devices.push_back(device);
        }
    }
    devices.push_back(&cpu_device());
    return devices;
}

void Model::check_token(int32_t token) const {
    require(token >= 0 && token < n_vocab(), "Token id ", token,
            " is out of range: the vocabulary has ", n_vocab(), " tokens.");
}

void Model::embed(const int32_t* tokens, int count, float* out, int n_threads) const {
    look_up(weights().embedding, tokens, count, out, n_threads);
}

void Model::embed_for_prediction(const int32_t* tokens, int count, float* out,
                                 int n_threads) const {
    look_up(weights().prediction.value().embedding, tokens, count, out, n_threads);
}

Model::Reads Model::bytes_per_token() const {
    Reads reads;
    const auto& block = weights().prediction;
    for (const Recipe& recipe : blueprint_.recipes) {
        if (recipe.layer == Recipe::kEmbeddingLayer) continue;
        const bool is_routed = recipe.tensor->ne[2] > 1;
        const uint64_t bytes =
            is_routed ? recipe.size() / config_.n_expert * config_.n_expert_used : recipe.size();
        if (recipe.predicts || (block && recipe.tensor == block->head)) reads.draft += bytes;
        if (!recipe.predicts && is_routed) reads.all_experts += recipe.size();
        if (!recipe.predicts) reads.weights += bytes, reads.experts += is_routed ? bytes : 0;
    }
    for (const ExpertWeights* w : weights().sparse_layers()) {
        if (w->narrow_router)
            reads.weights -= ggml_nbytes(w->router) - ggml_nbytes(w->narrow_router);
    }
    return reads;
}

uint64_t Model::state_bytes() const {
    const auto n_delta = std::count(config_.is_delta.begin(), config_.is_delta.end(), true);
    return n_delta * (conv_state_bytes(config_) + recurrent_state_bytes(config_));
}

void Model::check_servers() const {
    for (const Device* device : placement_.layers) require_connected(*device);
}

void Model::check_weights() const {
    check_servers();
    watch_.check();
}

}  // namespace qn
