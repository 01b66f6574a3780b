#include "ops/ops.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "ops/span_tables.h"

namespace qn {
namespace {

bool taken(Tensor result) { return result; }
bool taken(const Routing& result) { return result.logits; }
bool taken(const std::vector<Tensor>& results) { return !results.empty(); }

double bytes_of(Tensor t) { return double(ggml_row_size(t->type, ggml_nelements(t))); }

// Uploading a layer's experts takes the same time for any number of tokens, and the CPU's time
// grows with them. They break even near two rows an expert for every three threads.
bool is_worth_uploading(const ExpertWeights& w, int64_t n_tokens, int n_threads) {
    if (const char* least = std::getenv("QWEN3NEXT_UPLOAD_TOKENS"))
        return n_tokens >= std::atoll(least);
    return n_tokens > 1 &&
           n_tokens * w.n_used >= w.routed.up->ne[2] * std::max(4, n_threads * 2 / 3);
}

}  // namespace

Tensor keep(Tensor x) {
    ggml_set_output(x);
    if (x->view_src) ggml_set_output(x->view_src);
    return x;
}

// ---- Choosing a tier and a device ----

Tier* Ops::tuned(const Device& device) const {
    const auto found = tiers_.tuned.find(&device);
    return found == tiers_.tuned.end() ? nullptr : found->second;
}

template <class Result, class Op>
Result Ops::try_tuned(const char* name, const Device& device, Lowering<Result, Op> lowering,
                      const Op& op) {
    Tier* tier = tuned(device);
    if (!tier) return {};
    tier->activate();
    builder_.begin({name, tier->name(), &device});
    return (tier->*lowering)(builder_, op);
}

template <class Result, class Op>
Result Ops::portable(const char* name, const Device& device, Lowering<Result, Op> lowering,
                     const Op& op) {
    builder_.begin({name, tiers_.portable->name(), &device});
    return (tiers_.portable->*lowering)(builder_, op);
}

template <class Result, class Op>
Result Ops::lower(const char* name, const Device& device, Lowering<Result, Op> lowering,
                  const Op& op) {
    const Result result = try_tuned(name, device, lowering, op);
    return taken(result) ? result : portable(name, device, lowering, op);
}

Tensor Ops::fetch(const Device& device, Tensor x) {
    if (&builder_.device_of(x) == &device) return x;
    // Not every pair of GPUs can reach each other, but each can reach RAM.
    if (!device.is_cpu()) x = fetch(cpu_device(), x);
    builder_.begin({"transfer", "copy", &device});
    return builder_.once(join("copy of ", x), [&] {
        count("transfer", {bytes_of(x), 0});
        return builder_.transfer(x);
    });
}

// ---- The ops ----

std::vector<Tensor> Ops::project(const char* name, NormProject op) {
    const Device& device = tiers_.device_of(op.norm.weight);
    op.x = fetch(device, op.x);
    for (Tensor weights : op.weights) count_product(name, weights, op.x->ne[1]);
    return lower(name, device, &Tier::norm_project, op);
}

Tensor Ops::logits(Tensor x, const Norm& norm, Tensor weights) {
    return project("output", {x, norm, {weights}})[0];
}

Tensor Ops::gated_project(Tensor x, const Norm& norm, Tensor gate, Tensor up) {
    const Device& device = tiers_.device_of(norm.weight);
    x = fetch(device, x);
    if (Tensor y = try_tuned("gated_project", device, &Tier::gated_project, {x, norm, gate, up})) {
        for (Tensor weights : {gate, up}) count_product("gated_project", weights, x->ne[1]);
        return y;
    }
    const auto [gates, ups] = norm_project(x, norm, {gate, up});
    return swiglu(gates, ups);
}

Tensor Ops::project_add(Tensor x, Tensor weights, Tensor residual) {
    const Device& device = builder_.device_of(x);
    count_product("project_add", weights, x->ne[1]);
    if (residual) residual = fetch(device, residual);
    return lower("project_add", device, &Tier::project_add, {x, weights, residual});
}

Tensor Ops::swiglu(Tensor gate, Tensor up, Tensor scale) {
    count("swiglu", {3 * bytes_of(gate), 0});
    return lower("swiglu", builder_.device_of(gate), &Tier::swiglu, {gate, up, scale});
}

// Decay, S^T k, the update and S^T q take 7 operations for each element of the state.
Tensor Ops::delta_rule(const Device& device, const DeltaRule& op) {
    count("delta_rule", {2 * (bytes_of(op.state) + bytes_of(op.q) + bytes_of(op.v)),
                         7.0 * op.heads.key_dim * double(ggml_nelements(op.v))});
    return lower("delta_rule", device, &Tier::delta_rule, op);
}

Tensor Ops::delta_net(Tensor qkv, Tensor z, Tensor gates, const DeltaWeights& w,
                      const DeltaState& state) {
    const double state_bytes =
        double(builder_.step().spans.size() * state.layout.state_size() * sizeof(float));
    count("delta_net", {2 * (state_bytes + bytes_of(z)) + bytes_of(qkv) + bytes_of(w.conv),
                        7.0 * w.heads.key_dim * double(ggml_nelements(z))});
    return lower("delta_net", builder_.device_of(qkv), &Tier::delta_net, {qkv, z, gates, w, state});
}

void Ops::commit(const Device& device, const Commit& op) {
    lower("commit", device, &Tier::commit, op);
}

Tensor Ops::qk_norm_rope(Tensor q_gate, Tensor k, Tensor v, const AttentionWeights& w,
                         const KvCache& cache) {
    count("qk_norm_rope", {(q_gate ? bytes_of(q_gate) : 0) + 3 * bytes_of(k), 0});
    return lower("qk_norm_rope", builder_.device_of(k), &Tier::qk_norm_rope,
                 {q_gate, k, v, w, cache});
}

// Its work depends on the positions, so it is counted for one row of the cache.
Tensor Ops::attention(Tensor q, Tensor q_gate, const AttentionHeads& heads, const KvCache& cache) {
    count("attention", {double(cache.k.row_bytes + cache.v.row_bytes), 4.0 * double(q->ne[0])});
    return lower("attention", builder_.device_of(q), &Tier::attention, {q, q_gate, heads, cache});
}

Routing Ops::route(Tensor x, const ExpertWeights& w) {
    for (Tensor weights : {w.router, w.shared_gate}) count_product("route", weights, x->ne[1]);
    return lower("route", builder_.device_of(x), &Tier::route,
                 {x, w.norm, w.router, w.shared_gate});
}

Tensor Ops::experts(Tensor x, const Routing& routing, const ExpertWeights& w) {
    const Device& here = builder_.device_of(x);
    Experts op{x, w.norm, routing, w.n_used, w.routed, w.shared, x};
    count_mlp(w.routed, x->ne[1] * w.n_used);
    if (&tiers_.device_of(w.routed.up) == &here) return experts_beside(op, w);

    if (here.kind != DeviceKind::rpc && is_worth_uploading(w, x->ne[1], builder_.n_threads())) {
        // Without a tuned tier ggml's scheduler runs the step, and it copies weights by itself.
        if (!tuned(here)) return experts_beside(op, w);
        op.routed = upload(here, w.routed);
        return experts_beside(op, w);
    }

    // Only what is too large for the GPU runs on the CPU.
    const Device& cpu = cpu_device();
    op.shared.reset();
    op.residual = fetch(cpu, shared_expert(x, routing, w));
    op.x = fetch(cpu, x);
    op.norm = w.routed_norm;
    op.routing = {fetch(cpu, routing.logits), nullptr};
    return lower("experts_up", cpu, &Tier::experts, op);
}

// On the device that holds the op's input.
Tensor Ops::experts_beside(Experts op, const ExpertWeights& w) {
    const Device& here = builder_.device_of(op.x);
    Tensor y = try_tuned("experts_up", here, &Tier::experts, op);
    if (!y && tuned(here)) {
        op.shared.reset();
        op.residual = shared_expert(op.x, op.routing, w);
        return lower("experts_up", here, &Tier::experts, op);
    }
    count_mlp(w.shared, op.x->ne[1]);
    return y ? y : portable("experts_up", here, &Tier::experts, op);
}

Tensor Ops::shared_expert(Tensor x, const Routing& routing, const ExpertWeights& w) {
    const auto [gate, up] = norm_project(x, w.norm, {w.shared.gate, w.shared.up});
    return project_add(swiglu(gate, up, routing.shared_logit), w.shared.down, x);
}

// All layers share three rooms. Gate and up are multiplied while down arrives, and down while the
// next gate does, so the link never rests.
Mlp Ops::upload(const Device& device, const Mlp& experts) {
    builder_.begin({"upload", "copy", &device});
    const auto send = [&](const char* role, Tensor weights) {
        Tensor room = builder_.once(role, [&] { return builder_.scratch(GGML_TYPE_F32, {1}); });
        const size_t bytes = size_t(bytes_of(weights)) + kUploadTailBytes;
        room->ne[0] = std::max(room->ne[0], int64_t(ceil_div(bytes, sizeof(float))));
        std::fill(room->nb + 1, room->nb + GGML_MAX_DIMS, room->ne[0] * sizeof(float));
        count("upload", {bytes_of(weights), 0});
        return builder_.upload(weights, room);
    };
    return {send("gate", experts.gate), send("up", experts.up), send("down", experts.down)};
}

Tensor Ops::candidates(const Candidates& op) {
    return try_tuned("candidates", builder_.device_of(op.logits), &Tier::candidates, op);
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
    const Device& device = tiers_.device_of(op.hidden_norm.weight);
    op.embedded = fetch(device, op.embedded);
    if (op.x) op.x = fetch(device, op.x);
    builder_.begin({"pair_rows", "copy", &device});
    op.sources = hidden_sources(builder_);
    return lower("pair_rows", device, &Tier::pair_rows, op);
}

// ---- Notes ----

void Ops::trace(std::initializer_list<std::pair<const char*, Tensor>> results) {
    if (!notes_.tracing) return;
    for (const auto& [name, x] : results) notes_.traced[trace_prefix_ + name] = keep(x);
}

void Ops::count(const char* name, Work work) {
    notes_.work[name].bytes += work.bytes;
    notes_.work[name].flops += work.flops;
}

// Of several experts' matrices it counts as many as even routing would read.
void Ops::count_product(const char* name, Tensor weights, int64_t n_rows) {
    const double share_read = 1 - std::pow(1 - 1 / double(weights->ne[2]), double(n_rows));
    count(name,
          {bytes_of(weights) * share_read, 2.0 * double(weights->ne[0] * weights->ne[1] * n_rows)});
}

void Ops::count_mlp(const Mlp& mlp, int64_t n_rows) {
    count_product("experts_up", mlp.gate, n_rows);
    count_product("experts_up", mlp.up, n_rows);
    count_product("experts_down", mlp.down, n_rows);
}

}  // namespace qn
