// The tuned tier of NVIDIA GPUs. Plain C++: it can be included without CUDA's headers.
#pragma once

#include <memory>

#include "ops/cuda/counters.h"
#include "ops/cuda/products/weights.h"
#include "ops/tier.h"

namespace qn::cuda {

// Its device is the current one whenever it is constructed, lowers an op or runs a kernel.
class CudaTier final : public Tier {
public:
    explicit CudaTier(int ordinal);

    const char* name() const override { return "cuda"; }
    void activate() override;

    // Whether it takes these routed experts, wherever they lie.
    static bool takes_experts(const Mlp& routed, int n_experts, int n_used);

    bool reads_pages(const AttentionHeads&) const override;

    Tensor delta_rule(Builder&, const DeltaRule&) override;
    Tensor delta_net(Builder&, const DeltaNet&) override;
    Tensor commit(Builder&, const Commit&) override;
    Tensor qk_norm_rope(Builder&, const QkNormRope&) override;
    Tensor attention(Builder&, const Attention&) override;
    std::vector<Tensor> rope_attention(Builder&, const RopeAttention&) override;
    std::vector<Tensor> norm_project(Builder&, const NormProject&) override;
    Tensor gated_project(Builder&, const GatedProject&) override;
    Tensor project_add(Builder&, const ProjectAdd&) override;
    Tensor swiglu(Builder&, const Swiglu&) override;
    Routing route(Builder&, const Route&) override;
    Tensor experts(Builder&, const Experts&) override;
    Tensor take_rows(Builder&, const TakeRows&) override;
    Tensor pair_rows(Builder&, const PairRows&) override;
    Tensor candidates(Builder&, const Candidates&) override;

private:
    int ordinal_;
    Counters counters_;
    std::shared_ptr<const Codebooks> codebooks_ = upload_codebooks();
};

}  // namespace qn::cuda
