// The fused ops in which the model is written. Each runs on the device that holds its weights, in
// the best tier that takes it. Their contracts are in the headers beside this one.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <utility>

#include "ops/tier.h"

namespace qn {

// Where ops may run.
struct Tiers {
    std::function<const Device&(Tensor weight)> device_of;
    std::map<const Device*, Tier*> tuned;
    Tier* portable;
};

// What a step does, for the profile.
struct Work {
    double bytes = 0;
    double flops = 0;
};

// What a graph leaves behind besides its nodes.
struct Notes {
    std::map<std::string, Work> work;  // by phase
    bool tracing = false;
    std::map<std::string, Tensor> traced;
};

class Ops {
public:
    Ops(Builder& builder, const Tiers& tiers, Notes& notes)
        : builder_(builder), tiers_(tiers), notes_(notes) {}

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
    Tensor attention(Tensor q, Tensor q_gate, const AttentionHeads& heads, const KvCache& cache);
    Routing route(Tensor x, const ExpertWeights& w);
    Tensor experts(Tensor x, const Routing& routing, const ExpertWeights& w);

    // norm_project, under its own name in the profile.
    Tensor logits(Tensor x, const Norm& norm, Tensor weights);

    // Null where the device has no such op.
    Tensor candidates(const Candidates& op);

    // Null for no rows.
    Tensor take_rows(Tensor x, const RowList& rows);

    // It makes the op's `sources`.
    Tensor pair_rows(PairRows op);

    // While tracing, keeps these results under their names, after the current prefix.
    void trace(std::initializer_list<std::pair<const char*, Tensor>> results);
    void set_trace_prefix(std::string prefix) { trace_prefix_ = std::move(prefix); }

private:
    template <class Result, class Op>
    using Lowering = Result (Tier::*)(Builder&, const Op&);

    template <class Result, class Op>
    Result try_tuned(const char* name, const Device& device, Lowering<Result, Op> lowering,
                     const Op& op);
    template <class Result, class Op>
    Result portable(const char* name, const Device& device, Lowering<Result, Op> lowering,
                    const Op& op);
    template <class Result, class Op>
    Result lower(const char* name, const Device& device, Lowering<Result, Op> lowering,
                 const Op& op);

    std::vector<Tensor> project(const char* name, NormProject op);
    Tensor experts_beside(Experts op, const ExpertWeights& w);
    Tensor shared_expert(Tensor x, const Routing& routing, const ExpertWeights& w);
    Mlp upload(const Device& device, const Mlp& experts);
    Tensor fetch(const Device& device, Tensor x);
    Tier* tuned(const Device& device) const;

    void count(const char* name, Work work);
    void count_product(const char* name, Tensor weights, int64_t n_rows);
    void count_mlp(const Mlp& mlp, int64_t n_rows);

    Builder& builder_;
    const Tiers& tiers_;
    Notes& notes_;
    std::string trace_prefix_;
};

// Keeps the allocator from reusing a result's memory.
Tensor keep(Tensor x);

}  // namespace qn
