// The portable tier: stock ggml ops only, ordered so that the back ends' own fusions fire.
#pragma once

#include "ops/tier.h"

namespace qn::portable {

class PortableTier final : public Tier {
public:
    explicit PortableTier(qn_kernels kernels) : kernels_(kernels) {}

    const char* name() const override { return "portable"; }

    std::vector<Tensor> norm_project(Builder& b, const NormProject& op) override;
    Tensor project_add(Builder& b, const ProjectAdd& op) override;
    Tensor swiglu(Builder& b, const Swiglu& op) override;
    Tensor delta_rule(Builder& b, const DeltaRule& op) override;
    Tensor delta_net(Builder& b, const DeltaNet& op) override;
    Tensor commit(Builder& b, const Commit& op) override;
    Tensor qk_norm_rope(Builder& b, const QkNormRope& op) override;
    Tensor attention(Builder& b, const Attention& op) override;
    Routing route(Builder& b, const Route& op) override;
    Tensor experts(Builder& b, const Experts& op) override;
    Tensor take_rows(Builder& b, const TakeRows& op) override;
    Tensor pair_rows(Builder& b, const PairRows& op) override;

private:
    qn_kernels kernels_;
};

}  // namespace qn::portable
