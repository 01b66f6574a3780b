// Where ops run, and how their operands get there.
#pragma once

#include <functional>

#include "ops/ops.h"

namespace qn {

using DeviceOfWeight = std::function<const Device&(Tensor weight)>;

// Each op runs where its weights lie, but for experts in RAM that many rows want.
class WeightPlacer final : public Placer {
public:
    WeightPlacer(Builder& builder, const DeviceOfWeight& device_of, const Tiers& tiers,
                 Observer& observer)
        : builder_(builder), device_of_(device_of), tiers_(tiers), observer_(observer) {}

    const Device& device_of(Tensor weight) const override { return device_of_(weight); }
    Tensor fetch(const Device& device, Tensor x) override;
    std::optional<Mlp> fetch_experts(Tensor x, const ExpertWeights& w) override;

private:
    Tensor upload(const char* role, Tensor weights);

    Builder& builder_;
    const DeviceOfWeight& device_of_;
    const Tiers& tiers_;
    Observer& observer_;
};

}  // namespace qn
