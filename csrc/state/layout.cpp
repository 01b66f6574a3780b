#include "state/layout.h"

namespace qn {

Layout::Layout(const Model& model, qn_kv_type type_k, qn_kv_type type_v,
               const std::function<bool(const Device&)>& reads_pages)
    : delta{model.config().delta, model.config().conv_kernel} {
    const Config& config = model.config();
    const auto add_state = [&](const Device* device) {
        if (delta_groups.empty() || delta_groups.back().device != device)
            delta_groups.push_back({device, 0});
        return DeltaState{delta, int(delta_groups.size()) - 1, delta_groups.back().n_layers++};
    };
    const auto add_rows = [&](KvGroup& group, ggml_type type) {
        require(config.attention.dim % ggml_blck_size(type) == 0,
                "A Q8_0 KV cache needs heads whose width is a multiple of 32.");
        const size_t row_bytes = ggml_row_size(type, config.attention.dim * config.attention.n_kv);
        const int64_t before = group.parts.empty() ? 0 : group.token_bytes();
        return group.parts.emplace_back(KvRows{type, int64_t(row_bytes), before});
    };
    // An extent for each layer stays within every back end's limit on a buffer's size, and needs
    // little room to grow in.
    const auto add_cache = [&](const Device* device) {
        if (kv_groups.empty() || kv_groups.back().device != device || !kv_groups.back().is_paged)
            kv_groups.push_back({device, reads_pages(*device), {}});
        KvGroup& group = kv_groups.back();
        return KvCache{int(kv_groups.size()) - 1, group.is_paged, add_rows(group, kv_type(type_k)),
                       add_rows(group, kv_type(type_v))};
    };

    for (int i = 0; i < config.n_layer(); ++i) {
        const Device* device = model.placement().layers[i];
        if (config.is_delta[i]) {
            layers.emplace_back(add_state(device));
        } else {
            layers.emplace_back(add_cache(device));
        }
    }
    if (model.weights().prediction) {
        prediction = add_cache(model.placement().layers.back());
        hidden_size = config.n_embd;
    }
}

size_t Layout::bytes_of(qn_part part) const {
    if (part == QN_PART_HIDDEN) return hidden_size * sizeof(float);
    if (part == QN_PART_PREDICTION_KV)
        return prediction ? prediction->k.row_bytes + prediction->v.row_bytes : 0;
    size_t state = 0, kv = 0;
    for (const auto& layer : layers) {
        if (const auto* cache = std::get_if<KvCache>(&layer)) {
            kv += cache->k.row_bytes + cache->v.row_bytes;
        } else {
            state += (delta.conv_size() + delta.recurrent_size()) * sizeof(float);
        }
    }
    return part == QN_PART_STATE ? state : kv;
}

}  // namespace qn
