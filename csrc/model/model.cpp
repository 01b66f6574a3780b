#include "model/model.h"

#include <algorithm>

#include "base/parallel.h"

namespace qn {
namespace {

// FNV-1a. Saved sessions hold the result, so neither it nor what it is fed may change.
class Hash {
public:
    void add(const char* bytes, size_t size) {
        for (size_t i = 0; i < size; ++i) value = (value ^ uint8_t(bytes[i])) * 0x100000001b3;
    }
    void add(const std::string& text) { add(text.data(), text.size()); }

    uint64_t value = 0xcbf29ce484222325;
};

}  // namespace

Model::Model(const GgufFile& file, const qn_model_options& options)
    : config_(read_config(file, options.rope)),
      blueprint_(read_blueprint(file, config_)),
      kernels_(options.kernels),
      stages_(find_devices(options.devices ? options.devices : "auto")),
      placement_(place(config_, blueprint_.recipes, stages_, options)),
      memory_(blueprint_.recipes, placement_, std::max(1, options.context.n_threads),
              [&](uint64_t done, uint64_t total) {
                  if (options.progress && !options.progress(done, total, options.user)) {
                      throw Error(QN_CANCELLED, "Loading was cancelled.");
                  }
              }) {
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
    constexpr int kTokensPerTask = 128;  // about as long as starting a thread takes
    const Tensor table = weights().embedding;
    parallel_for(ceil_div(count, kTokensPerTask), n_threads, [&](size_t task, int) {
        const int first = int(task) * kTokensPerTask,
                  last = std::min(count, first + kTokensPerTask);
        for (int i = first; i < last; ++i) {
            dequantize(table->type, row<char>(table, tokens[i]), out + i * table->ne[0],
                       table->ne[0]);
        }
    });
}

uint64_t Model::weight_bytes_per_token() const {
    uint64_t bytes = 0;
    for (const Recipe& recipe : blueprint_.recipes) {
        if (recipe.layer == Recipe::kEmbeddingLayer) continue;
        bytes += recipe.tensor->ne[2] > 1 ? recipe.size() / config_.n_expert * config_.n_expert_used
                                          : recipe.size();
    }
    return bytes;
}

uint64_t Model::state_bytes() const {
    const auto n_delta = std::count(config_.is_delta.begin(), config_.is_delta.end(), true);
    return n_delta * (conv_state_bytes(config_) + recurrent_state_bytes(config_));
}

// It reads the weights as the loader presents them, so a file and its repaired copy agree.
uint64_t Model::fingerprint() const {
    const AttentionHeads& attention = config_.attention;
    Hash hash;
    hash.add(join(config_.architecture, ' ', config_.n_expert_used, ' ', config_.eps, ' ',
                  attention.rope_dim, ' ', attention.rope_base, ' ',
                  attention.rope_scaling.factor));
    std::vector<char> sample;
    for (const Recipe& recipe : blueprint_.recipes) {
        const Tensor tensor = recipe.tensor;
        hash.add(join(' ', int(tensor->type), ' ', tensor->ne[0], ' ', ggml_nrows(tensor)));
        sample.resize(tensor->nb[1]);
        for (const int64_t at : {int64_t(0), ggml_nrows(tensor) / 2, ggml_nrows(tensor) - 1}) {
            recipe.gather(at, 1, sample.data());
            hash.add(sample.data(), sample.size());
        }
    }
    return hash.value;
}

}  // namespace qn
