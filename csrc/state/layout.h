// How a sequence's memory is dealt out over a model's devices, for one pair of KV types.
#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "model/model.h"
#include "state/layer_state.h"

namespace qn {

struct Layout {
    Layout(const Model& model, qn_kv_type type_k, qn_kv_type type_v,
           const std::function<bool(const Device&)>& reads_pages);

    struct DeltaGroup {
        const Device* device;
        int n_layers;
    };

    struct KvGroup {
        const Device* device;
        bool is_paged;
        std::vector<KvRows> parts;

        int64_t token_bytes() const { return parts.back().bytes_before + parts.back().row_bytes; }
    };

    // Of one token, for the rows of a KV cache.
    size_t bytes_of(qn_part part) const;

    DeltaLayout delta;
    std::vector<DeltaGroup> delta_groups;
    std::vector<KvGroup> kv_groups;

    std::vector<std::variant<DeltaState, KvCache>> layers;
    std::optional<KvCache> prediction;  // the prediction block's
    int hidden_size = 0;                // of the trunk's last output, which that block needs
};

}  // namespace qn
