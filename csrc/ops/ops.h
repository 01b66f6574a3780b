// The fused ops in which the model is written. Each goes to the best tier of its device that
// takes it. Their contracts are in the headers beside this one.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "ops/tier.h"

namespace qn {

struct Tiers {
    std::map<const Device*, Tier*> tuned;
    Tier* portable;
};

// Says on which device an op runs, and brings its operands there.
class Placer {
public:
    virtual ~Placer() = default;
    virtual const Device& device_of(Tensor weight) const = 0;
    virtual Tensor fetch(const Device& device, Tensor x) = 0;  // null for null
    virtual Tensor fetch_add(Tensor x, Tensor addend) = 0;     // on the addend's device

    // As in Experts. With `cached`, the CPU is to multiply the others.
    struct Routed {
        Mlp weights, places{};
        CachedExperts* cached = nullptr;
    };

    // The routed experts as x's device can read them; nothing if the CPU is to multiply them all.
    virtual std::optional<Routed> fetch_experts(Tensor x, const ExpertWeights& w) = 0;
};

// Hears of every op that has been lowered, or tensor that is copied.
class Observer {
public:
    using AnyOp =
        std::variant<const NormProject*, const GatedProject*, const ProjectAdd*, const Route*,
                     const Experts*, const Swiglu*, const DeltaRule*, const DeltaNet*,
                     const Commit*, const QkNormRope*, const Attention*, const RopeAttention*,
                     const TakeRows*, const PairRows*, const Candidates*, Tensor>;

    virtual ~Observer() = default;
    virtual void note(const char* phase, AnyOp op) = 0;
    virtual void trace(const std::string& name, Tensor result) = 0;
};

class Ops {
public:
    Ops(Builder& builder, const Tiers& tiers, Placer& placer, Observer& observer)
        : builder_(builder), tiers_(tiers), placer_(placer), observer_(observer) {}

    template <size_t N>
    std::array<Tensor, N> norm_project(Tensor x, const Norm& norm, const Tensor (&weights)[N]) {
        const std::vector<Tensor> results =
            project("norm_project", {x, norm, {weights, weights + N}});
        std::array<Tensor, N> array{};
        std::copy(results.begin(), results.end(), array.begin());
        return array;
    }

    Tensor gated_project(Tensor x, const Norm& norm, Tensor gate, Tensor up);
    Tensor project_add(Tensor x, Tensor weights, Tensor residual);
    Tensor swiglu(Tensor gate, Tensor up, Tensor scale = nullptr);
    Tensor delta_rule(const Device& device, const DeltaRule& op);
    Tensor delta_net(Tensor qkv, Tensor z, Tensor gates, const DeltaWeights& w,
                     const DeltaState& state);
    void commit(const Device& device, const Commit& op);
    Tensor qk_norm_rope(Tensor q_gate, Tensor k, Tensor v, const AttentionWeights& w,
                        const KvCache& cache);
    // Gives the queries and the result.
    std::array<Tensor, 2> rope_attention(Tensor q_gate, Tensor k, Tensor v,
                                         const AttentionWeights& w, const KvCache& cache);
    Routing route(Tensor x, const ExpertWeights& w);
    Tensor experts(Tensor x, const Routing& routing, const ExpertWeights& w);

    // norm_project, under its own name in the profile.
    Tensor logits(Tensor x, const Norm& norm, Tensor weights);

    // Null where the device has no such op.
    Tensor candidates(const Candidates& op);

    // Where a GPU's tuned tier runs the step, a copy in RAM that the graph makes. That saves a call
    // to the GPU afterwards. Elsewhere, and for null, x itself.
    Tensor deliver(Tensor x);

    // Null for no rows.
    Tensor take_rows(Tensor x, const RowList& rows);

    // It makes the op's `sources`.
    Tensor pair_rows(PairRows op);

    // Shows the observer these results, named after the current prefix.
    void trace(std::initializer_list<std::pair<const char*, Tensor>> results);
    void set_trace_prefix(std::string prefix) { trace_prefix_ = std::move(prefix); }

private:
    template <class Result, class Op>
    using Lowering = Result (Tier::*)(Builder&, const Op&);

    template <class Result, class Op>
    Result offer(Tier* tier, const char* name, const Device& device, Lowering<Result, Op> lowering,
                 const Op& op);
    template <class Result, class Op>
    Result lower(const char* name, const Device& device, Lowering<Result, Op> lowering,
                 const Op& op);

    std::vector<Tensor> project(const char* name, NormProject op);
    Experts for_cpu(const Experts& op, const ExpertWeights& w);
    Tensor experts_beside(Experts op, const ExpertWeights& w);
    Tensor shared_expert(Tensor x, const Routing& routing, const ExpertWeights& w);
    Tier* tuned(const Device& device) const;

    Builder& builder_;
    const Tiers& tiers_;
    Placer& placer_;
    Observer& observer_;
    std::string trace_prefix_;
};

// Keeps the allocator from reusing a result's memory.
Tensor keep(Tensor x);

}  // namespace qn
