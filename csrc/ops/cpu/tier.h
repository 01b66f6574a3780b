// The tuned tier of the CPU.
#pragma once

#include "ops/cpu/isa.h"
#include "ops/cpu/products/ranges.h"
#include "ops/cpu/tasks.h"
#include "ops/tier.h"

namespace qn::cpu {

class CpuTier final : public Tier {
public:
    explicit CpuTier(Isa isa = chosen_isa()) : isa_(isa) {}

    // The instruction set in use.
    const char* name() const override;

    bool reads_pages(const AttentionHeads&) const override;

    Tensor delta_rule(Builder&, const DeltaRule&) override;
    Tensor delta_net(Builder&, const DeltaNet&) override;
    Tensor commit(Builder&, const Commit&) override;
    Tensor qk_norm_rope(Builder&, const QkNormRope&) override;
    Tensor attention(Builder&, const Attention&) override;
    std::vector<Tensor> norm_project(Builder&, const NormProject&) override;
    Tensor project_add(Builder&, const ProjectAdd&) override;
    Tensor swiglu(Builder&, const Swiglu&) override;
    Routing route(Builder&, const Route&) override;
    Tensor experts(Builder&, const Experts&) override;

private:
    const Isa isa_;
    TaskQueue tasks_;
    RangeQueue ranges_;
};

}  // namespace qn::cpu
