// Which device holds which layer.
#pragma once

#include <vector>

#include "base/device.h"
#include "model/config.h"
#include "model/recipe.h"

namespace qn {

struct Placement {
    std::vector<const Device*> layers;  // and last, the output's
    int n_cpu_moe = 0;                  // the first this many layers' routed experts stay in RAM
    int n_ctx_fit = 0;                  // the longest sequence for which that leaves room
    bool caches_experts = false;        // some of those in RAM, on their layers' GPUs

    // The prediction block's, which count as the output's, follow the last layer's.
    bool has_experts_in_ram(size_t layer) const;
    const Device& device_of(const Recipe& recipe) const;
};

// Splits the layers over `devices` in order. Throws if the weights do not fit.
Placement place(const Config& config, const std::vector<Recipe>& recipes,
                const std::vector<Device>& devices, const qn_model_options& options,
                bool may_cache);

// The sizes of one sequence's state in one layer.
size_t conv_state_bytes(const Config& config);
size_t recurrent_state_bytes(const Config& config);

// Of one token in one attention layer.
double kv_bytes(const Config& config, qn_kv_type type_k, qn_kv_type type_v);

inline ggml_type kv_type(qn_kv_type type) {
    return type == QN_KV_Q8_0 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
}

}  // namespace qn
