// Lowers the ops that multiply by weights. Tensors have no addresses while a graph is built, so
// each op is described twice: then, to size its workspace, and again when it runs.
#include <algorithm>

#include "ops/cuda/program/program.h"
#include "ops/cuda/tier.h"
#include "ops/expert_scales.h"

namespace qn::cuda {
namespace {

// A grid's second dimension counts tiles of tokens, and must stay below 65,536.
constexpr int64_t kMaxTokens = 1 << 15;

int n_tokens(Tensor x) { return int(x->ne[1]); }

TokenRows token_rows(Tensor x) { return x ? TokenRows{row(x), row_stride(x)} : TokenRows{}; }

bool is_aligned(Tensor x) {
    return (x->ne[1] == 1 || x->nb[1] % 16 == 0) && x->view_offs % 16 == 0 &&
           x->ne[1] <= kMaxTokens;
}

bool are_supported(const std::vector<Tensor>& weights) {
    return std::all_of(weights.begin(), weights.end(),
                       [](Tensor w) { return Matrix::supports(w->type, w->ne[0], scales_of(w)); });
}

Matrix matrix(Tensor w) {
    Matrix m(w->type, int(w->ne[0]), int(w->ne[1]), w->data, int64_t(w->nb[2]));
    m.scale = scale_of(w);
    return m;
}

// Routed experts' weights, and the graph's inputs that go with them. Either may be null.
struct Routed {
    Routed(Builder& b, Tensor weights, Tensor places, int n_experts)
        : weights(weights), places(places), scales(expert_scales(b, weights, n_experts)) {}

    Matrix describe() const {
        Matrix m = matrix(weights);
        if (places) m.places = row<int64_t>(places);
        if (scales) m.scales = row(scales);
        return m;
    }

    Tensor weights, places, scales;
};

ProductInput input(Tensor x, const Norm& norm, const std::vector<Tensor>& weights,
                   const Codebooks* books) {
    int book_bytes = 0;
    for (Tensor w : weights) book_bytes = std::max<int>(book_bytes, matrix(w).book_bytes);
    return {token_rows(x),
            n_tokens(x),
            norm.weight ? row(norm.weight) : nullptr,
            norm.eps,
            {books, book_bytes}};
}

std::vector<Tensor> project(Builder& b, Tensor x, const Norm& norm,
                            const std::vector<Tensor>& weights, Tensor residual,
                            const Codebooks* books) {
    if (!is_aligned(x) || !are_supported(weights)) return {};
    // Each result starts on a 32-byte boundary, as a tensor of its own would.
    std::vector<int> offsets{0};
    for (Tensor w : weights) offsets.push_back(offsets.back() + round_up(int(w->ne[1]), 8));
    const auto describe = [=](Tensor y) {
        Projection p;
        p.input = input(x, norm, weights, books);
        p.n_matrices = int(weights.size());
        std::transform(weights.begin(), weights.end(), p.matrices, matrix);
        std::copy_n(offsets.begin(), p.n_matrices, p.offsets);
        p.residual = token_rows(residual);
        p.y = token_rows(y);
        return p;
    };
    const bool alone = weights.size() == 1;
    Tensor y = b.kernel(
        GGML_TYPE_F32, {alone ? weights[0]->ne[1] : offsets.back(), x->ne[1]}, {x, residual},
        [=](const Call& c) { launch_projection(describe(c.out), c.workspace, c.stream); },
        projection_workspace(describe(nullptr)),
        [=](Tensor out) { return ProgramOp{describe(out)}; });
    if (alone) return {y};
    std::vector<Tensor> results;
    for (size_t i = 0; i < weights.size(); ++i) {
        results.push_back(b.slice(y, offsets[i], weights[i]->ne[1]));
    }
    return results;
}

}  // namespace

std::vector<Tensor> CudaTier::norm_project(Builder& b, const NormProject& op) {
    return project(b, op.x, op.norm, op.weights, nullptr, codebooks_.get());
}

// The matrix form gains nothing by it, and would need a large workspace.
Tensor CudaTier::gated_project(Builder& b, const GatedProject& op) {
    if (n_tokens(op.x) > GatedProjection::kMaxTokens || !is_aligned(op.x) ||
        !are_supported({op.gate, op.up}))
        return nullptr;
    const auto describe = [=, books = codebooks_.get()](Tensor y) {
        GatedProjection p;
        p.input = input(op.x, op.norm, {op.gate, op.up}, books);
        p.n_matrices = 2, p.matrices[0] = matrix(op.gate), p.matrices[1] = matrix(op.up);
        p.y = token_rows(y);
        return p;
    };
    return b.kernel(
        GGML_TYPE_F32, {op.gate->ne[1], op.x->ne[1]}, {op.x},
        [=](const Call& c) { launch_gated(describe(c.out), c.workspace, c.stream); },
        gated_workspace(describe(nullptr)), [=](Tensor out) { return ProgramOp{describe(out)}; });
}

Tensor CudaTier::project_add(Builder& b, const ProjectAdd& op) {
    const auto y = project(b, op.x, {}, {op.weights}, op.residual, codebooks_.get());
    return y.empty() ? nullptr : y[0];
}

Routing CudaTier::route(Builder& b, const Route& op) {
    const auto y =
        project(b, op.x, op.norm, {op.router, op.shared_gate}, nullptr, codebooks_.get());
    return y.empty() ? Routing{} : Routing{y[0], y[1]};
}

bool CudaTier::takes_experts(const Mlp& routed, int n_experts, int n_used) {
    return are_supported({routed.gate, routed.up, routed.down}) &&
           n_experts <= Mixture::kMaxExperts && n_used <= Mixture::kMaxUsed;
}

Tensor CudaTier::experts(Builder& b, const Experts& op) {
    std::vector<Tensor> weights{op.routed.gate, op.routed.up, op.routed.down};
    if (op.shared) weights.insert(weights.end(), {op.shared->gate, op.shared->up, op.shared->down});
    const int n_experts = int(op.routing.logits->ne[0]);
    if (!is_aligned(op.x) || !is_aligned(op.residual) || !is_aligned(op.routing.logits) ||
        !are_supported(weights) || !takes_experts(op.routed, n_experts, op.n_used)) {
        return nullptr;
    }
    const Routed gate(b, op.routed.gate, op.places.gate, n_experts),
        up(b, op.routed.up, op.places.up, n_experts),
        down(b, op.routed.down, op.places.down, n_experts);
    const auto describe = [=, books = codebooks_.get()](Tensor y) {
        Mixture m;
        m.input = input(op.x, op.norm, weights, books);
        m.logits = token_rows(op.routing.logits);
        m.shared_logit = token_rows(op.routing.shared_logit);
        m.n_experts = n_experts;
        m.n_used = op.n_used;
        m.gate[0] = gate.describe(), m.up[0] = up.describe(), m.down[0] = down.describe();
        if (op.shared) {
            m.gate[1] = matrix(op.shared->gate), m.up[1] = matrix(op.shared->up);
            m.down[1] = matrix(op.shared->down);
        }
        m.residual = token_rows(op.residual);
        m.y = token_rows(y);
        return m;
    };
    const size_t workspace = mixture_workspace(describe(nullptr));
    // The first phase's results stay in the workspace; its node only orders the two.
    Tensor first = b.kernel(
        GGML_TYPE_F32, {},
        {op.x, op.routing.logits, op.routing.shared_logit, b.if_uploaded(op.routed.gate),
         b.if_uploaded(op.routed.up), gate.places, gate.scales, up.places, up.scales},
        [=](const Call& c) { launch_experts_up(describe(nullptr), c.workspace, c.stream); },
        workspace, [=](Tensor) { return ProgramOp{ExpertsUp{describe(nullptr)}}; });
    b.phase("experts_down");
    return b.kernel(
        GGML_TYPE_F32, {op.x->ne[0], op.x->ne[1]},
        {first, op.routing.logits, op.routing.shared_logit, op.residual,
         b.if_uploaded(op.routed.down), down.places, down.scales},
        [=](const Call& c) { launch_experts_down(describe(c.out), c.workspace, c.stream); },
        workspace, [=](Tensor out) { return ProgramOp{ExpertsDown{describe(out)}}; });
}

Tensor CudaTier::swiglu(Builder& b, const Swiglu& op) {
    const auto run = [=](const Call& c) {
        launch_swiglu(token_rows(op.gate), token_rows(op.up), token_rows(op.scale),
                      token_rows(c.out), int(op.gate->ne[0]), n_tokens(op.gate), c.stream);
    };
    return b.kernel(GGML_TYPE_F32, {op.gate->ne[0], op.gate->ne[1]}, {op.gate, op.up, op.scale},
                    run);
}

}  // namespace qn::cuda
