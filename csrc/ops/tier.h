// A tier is one way to lower the fused ops to nodes.
#pragma once

#include <vector>

#include "ops/attention.h"
#include "ops/builder.h"
#include "ops/candidates.h"
#include "ops/commit.h"
#include "ops/delta_net.h"
#include "ops/delta_rule.h"
#include "ops/experts.h"
#include "ops/gated_project.h"
#include "ops/norm_project.h"
#include "ops/pair_rows.h"
#include "ops/project_add.h"
#include "ops/qk_norm_rope.h"
#include "ops/rope_attention.h"
#include "ops/route.h"
#include "ops/swiglu.h"
#include "ops/take_rows.h"

namespace qn {

// Each method adds the op's nodes and returns its result. To decline a type or a shape it adds
// nothing and returns null (or nothing), and that op alone goes to the portable tier.
//
// A tier serves one device for one context, and outlives the graphs that it builds, so it may own
// tables and counters for its kernels.
class Tier {
public:
    virtual ~Tier() = default;
    virtual const char* name() const = 0;

    // Called before it lowers an op, for devices that a thread must first make current.
    virtual void activate() {}

    // Whether it takes both ops of an attention layer, which then has pages and not an extent.
    virtual bool reads_pages(const AttentionHeads&) const { return false; }

    virtual std::vector<Tensor> norm_project(Builder&, const NormProject&) { return {}; }
    virtual Tensor gated_project(Builder&, const GatedProject&) { return nullptr; }
    virtual Tensor project_add(Builder&, const ProjectAdd&) { return nullptr; }
    virtual Tensor swiglu(Builder&, const Swiglu&) { return nullptr; }
    virtual Tensor delta_rule(Builder&, const DeltaRule&) { return nullptr; }
    virtual Tensor delta_net(Builder&, const DeltaNet&) { return nullptr; }
    virtual Tensor commit(Builder&, const Commit&) { return nullptr; }
    virtual Tensor qk_norm_rope(Builder&, const QkNormRope&) { return nullptr; }
    virtual Tensor attention(Builder&, const Attention&) { return nullptr; }
    virtual std::vector<Tensor> rope_attention(Builder&, const RopeAttention&) { return {}; }
    virtual Routing route(Builder&, const Route&) { return {}; }
    virtual Tensor experts(Builder&, const Experts&) { return nullptr; }
    virtual Tensor take_rows(Builder&, const TakeRows&) { return nullptr; }
    virtual Tensor pair_rows(Builder&, const PairRows&) { return nullptr; }
    virtual Tensor candidates(Builder&, const Candidates&) { return nullptr; }
};

}  // namespace qn
