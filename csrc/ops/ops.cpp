#include "ops/ops.h"

#include <algorithm>

#include "ops/span_tables.h"

namespace qn {
namespace {

bool taken(Tensor result) { return result; }
bool taken(const Routing& result) { return result.logits; }
bool taken(const std::vector<Tensor>& results) { return !results.empty(); }

}  // namespace

Tensor keep(Tensor x) {
    ggml_set_output(x);
    if (x->view_src) ggml_set_output(x->view_src);
    return x;
}

// ---- Choosing a tier ----

Tier* Ops::tuned(const Device& device) const {
    const auto found = tiers_.tuned.find(&device);
    return found == tiers_.tuned.end() ? nullptr : found->second;
}

template <class Result, class Op>
Result Ops::offer(Tier* tier, const char* name, const Device& device, Lowering<Result, Op> lowering,
                  const Op& op) {
    if (!tier) return {};
    tier->activate();
    builder_.begin({name, tier->name(), &device});
    const Result result = (tier->*lowering)(builder_, op);
    if (taken(result)) observer_.note(name, &op);
    return result;
}

template <class Result, class Op>
Result Ops::lower(const char* name, const Device& device, Lowering<Result, Op> lowering,
                  const Op& op) {
    const Result result = offer(tuned(device), name, device, lowering, op);
    return taken(result) ? result : offer(tiers_.portable, name, device, lowering, op);
}

// ---- The ops ----

std::vector<Tensor> Ops::project(const char* name, NormProject op) {
    const Device& device = placer_.device_of(op.norm.weight);
    op.x = placer_.fetch(device, op.x);
    return lower(name, device, &Tier::norm_project, op);
}

Tensor Ops::logits(Tensor x, const Norm& norm, Tensor weights) {
    return project("output", {x, norm, {weights}})[0];
}

Tensor Ops::gated_project(Tensor x, const Norm& norm, Tensor gate, Tensor up) {
    const Device& device = placer_.device_of(norm.weight);
    x = placer_.fetch(device, x);
    const GatedProject op{x, norm, gate, up};
    if (Tensor y = offer(tuned(device), "gated_project", device, &Tier::gated_project, op))
        return y;
    const auto [gates, ups] = norm_project(x, norm, {gate, up});
    return swiglu(gates, ups);
}

Tensor Ops::project_add(Tensor x, Tensor weights, Tensor residual) {
    const Device& device = builder_.device_of(x);
    return lower("project_add", device, &Tier::project_add,
                 {x, weights, placer_.fetch(device, residual)});
}

Tensor Ops::swiglu(Tensor gate, Tensor up, Tensor scale) {
    return lower("swiglu", builder_.device_of(gate), &Tier::swiglu, {gate, up, scale});
}

Tensor Ops::delta_rule(const Device& device, const DeltaRule& op) {
    return lower("delta_rule", device, &Tier::delta_rule, op);
}

Tensor Ops::delta_net(Tensor qkv, Tensor z, Tensor gates, const DeltaWeights& w,
                      const DeltaState& state) {
    return lower("delta_net", builder_.device_of(qkv), &Tier::delta_net, {qkv, z, gates, w, state});
}

void Ops::commit(const Device& device, const Commit& op) {
    lower("commit", device, &Tier::commit, op);
}

Tensor Ops::qk_norm_rope(Tensor q_gate, Tensor k, Tensor v, const AttentionWeights& w,
                         const KvCache& cache) {
    return lower("qk_norm_rope", builder_.device_of(k), &Tier::qk_norm_rope,
                 {q_gate, k, v, w, cache});
}

std::array<Tensor, 2> Ops::rope_attention(Tensor q_gate, Tensor k, Tensor v,
                                          const AttentionWeights& w, const KvCache& cache) {
    const Device& device = builder_.device_of(k);
    const auto both = offer(tuned(device), "attention", device, &Tier::rope_attention,
                            {{q_gate, k, v, w, cache}});
    if (taken(both)) return {both[0], both[1]};
    Tensor q = qk_norm_rope(q_gate, k, v, w, cache);
    return {q, lower("attention", device, &Tier::attention, {q, q_gate, w.heads, cache})};
}

Routing Ops::route(Tensor x, const ExpertWeights& w) {
    return lower("route", builder_.device_of(x), &Tier::route,
                 {x, w.norm, w.router, w.shared_gate, w.narrow_router});
}

Tensor Ops::experts(Tensor x, const Routing& routing, const ExpertWeights& w) {
    Experts op{x, w.norm, routing, w.n_used, w.routed, w.shared, x};
    const Device& cpu = cpu_device();
    const std::optional<Placer::Routed> routed = placer_.fetch_experts(x, w);
    if (!routed) {
        Tensor residual = placer_.fetch(cpu, shared_expert(x, routing, w));
        op = for_cpu(op, w);
        op.residual = residual;
        return lower("experts_up", cpu, &Tier::experts, op);
    }
    op.routed = routed->weights, op.places = routed->places;
    if (!routed->cached) return experts_beside(op, w);

    // The CPU gets its operands first, and then the two work side by side.
    Experts misses = for_cpu(op, w);
    misses.cached = routed->cached;
    Tensor hits = experts_beside(op, w);
    return placer_.fetch_add(lower("experts_up", cpu, &Tier::experts, misses), hits);
}

// Only what is too large for the GPU: the routed experts, without a residual.
Experts Ops::for_cpu(const Experts& op, const ExpertWeights& w) {
    Tensor x = placer_.fetch(cpu_device(), op.x);
    const Routing routing{placer_.fetch(cpu_device(), op.routing.logits), nullptr};
    return {x, w.routed_norm, routing, w.n_used, w.routed, {}, nullptr};
}

// On the device that holds the op's input.
Tensor Ops::experts_beside(Experts op, const ExpertWeights& w) {
    const Device& here = builder_.device_of(op.x);
    if (Tensor y = offer(tuned(here), "experts_up", here, &Tier::experts, op)) return y;
    if (tuned(here)) {
        op.shared.reset();
        op.residual = shared_expert(op.x, op.routing, w);
    }
    return lower("experts_up", here, &Tier::experts, op);
}

Tensor Ops::shared_expert(Tensor x, const Routing& routing, const ExpertWeights& w) {
    const auto [gate, up] = norm_project(x, w.norm, {w.shared.gate, w.shared.up});
    return project_add(swiglu(gate, up, routing.shared_logit), w.shared.down, x);
}

Tensor Ops::candidates(const Candidates& op) {
    const Device& device = builder_.device_of(op.logits);
    return offer(tuned(device), "candidates", device, &Tier::candidates, op);
}

Tensor Ops::deliver(Tensor x) {
    if (!x) return nullptr;
    return keep(tuned(builder_.device_of(x)) ? placer_.fetch(cpu_device(), x) : x);
}

Tensor Ops::take_rows(Tensor x, const RowList& rows) {
    if (rows.empty()) return nullptr;
    if (int64_t(rows.size()) == x->ne[1]) return x;
    const Device& device = builder_.device_of(x);
    builder_.begin({"take_rows", "copy", &device});
    Tensor indices = builder_.input(GGML_TYPE_I32, {int64_t(rows.size())}, [&rows](void* data) {
        std::copy(rows.begin(), rows.end(), static_cast<int32_t*>(data));
    });
    return lower("take_rows", device, &Tier::take_rows, {x, indices});
}

Tensor Ops::pair_rows(PairRows op) {
    const Device& device = placer_.device_of(op.hidden_norm.weight);
    op.embedded = placer_.fetch(device, op.embedded);
    op.x = placer_.fetch(device, op.x);
    builder_.begin({"pair_rows", "copy", &device});
    op.sources = hidden_sources(builder_);
    return lower("pair_rows", device, &Tier::pair_rows, op);
}

void Ops::trace(std::initializer_list<std::pair<const char*, Tensor>> results) {
    for (const auto& [name, x] : results) observer_.trace(trace_prefix_ + name, x);
}

}  // namespace qn
