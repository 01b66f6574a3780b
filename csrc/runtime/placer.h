// Where ops run, and how their operands get there.
#pragma once

#include <functional>

#include "ops/ops.h"

namespace qn {

// Where a model's weights lie.
struct Whereabouts {
    std::function<const Device&(Tensor weight)> device_of;
    std::function<CachedExperts*(const Mlp& routed)> cached{};  // null for a layer without a cache
};

// Each op runs where its weights lie, but for experts in RAM that many rows want.
class WeightPlacer final : public Placer {
public:
    WeightPlacer(Builder& builder, const Whereabouts& weights, const Tiers& tiers,
                 Observer& observer)
        : builder_(builder), weights_(weights), tiers_(tiers), observer_(observer) {}

    const Device& device_of(Tensor weight) const override { return weights_.device_of(weight); }
    Tensor fetch(const Device& device, Tensor x) override;
    Tensor fetch_add(Tensor x, Tensor addend) override;
    std::optional<Routed> fetch_experts(Tensor x, const ExpertWeights& w) override;

private:
    Routed from_cache(const Device& device, CachedExperts& cached);
    Routed from_ram(const Device& device, const Mlp& routed, const CachedExperts* cached);
    Tensor room_for(const char* role, Tensor weights);

    Builder& builder_;
    const Whereabouts& weights_;
    const Tiers& tiers_;
    Observer& observer_;
};

}  // namespace qn
