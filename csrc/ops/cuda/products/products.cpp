// Picks the form of each product.
#include "ops/cuda/products/products.h"

#include "ops/cuda/products/matrix/gemm.h"
#include "ops/cuda/products/slab/slab.h"
#include "ops/cuda/products/vector/gemv.h"

namespace qn::cuda {
namespace {

int64_t n_weights(const Projection& p) {
    int64_t count = 0;
    for (const Matrix& m : p.matrices) count += int64_t(m.n_in) * m.n_out;
    return count;
}

// The vector form repeats its work for each token. But it saves a launch, and that is much of the
// time of a small matrix.
bool is_vector(const Projection& p) {
    constexpr int64_t kFewProducts = 56 << 20;
    const int n_tokens = p.input.n_tokens;
    return n_tokens == 1 || (n_tokens <= 4 && n_tokens * n_weights(p) <= kFewProducts);
}

// With more chunks than warps, the slab form reads the inputs again for every tile.
bool is_slab(const Projection& p) {
    constexpr int64_t kFewWeights = 16 << 20;
    return p.input.n_tokens <= slab::kTokens &&
           (p.matrices[0].n_chunks() <= slab::kWarps || n_weights(p) <= kFewWeights);
}

// The vector form reads an expert once for each of its tokens, which few tokens seldom share.
bool is_vector(const Mixture& m) {
    const int n_tokens = m.input.n_tokens;
    return n_tokens <= (2 * n_tokens * m.n_used <= m.n_experts ? 32 : 4);
}

// Gate and up, side by side in the workspace.
Projection ungated(const GatedProjection& gated, Carver& carver) {
    Projection p = gated;
    p.offsets[1] = round_up(p.matrices[0].n_out, 8);
    p.y.stride = 2 * p.offsets[1];
    p.y.data = carver.take<float>(size_t(p.y.stride) * p.input.n_tokens);
    return p;
}

}  // namespace

size_t projection_workspace(const Projection& p) {
    if (is_vector(p)) return 0;
    return is_slab(p) ? slab::Plan(p, nullptr).bytes : gemm::Partition(p, nullptr).bytes;
}

void launch_projection(const Projection& p, void* workspace, void* stream) {
    if (is_vector(p)) return gemv::project(p, stream);
    if (is_slab(p)) return slab::project(p, slab::Plan(p, workspace), stream);
    gemm::project(p, gemm::Partition(p, workspace), stream);
}

size_t gated_workspace(const GatedProjection& gated) {
    Carver carver(nullptr);
    const Projection p = ungated(gated, carver);
    return carver.used() + projection_workspace(p);
}

void launch_gated(const GatedProjection& gated, void* workspace, void* stream) {
    Carver carver(workspace);
    const Projection p = ungated(gated, carver);
    launch_projection(p, carver.take<char>(0), stream);
    launch_swiglu(p.y, {p.y.data + p.offsets[1], p.y.stride}, {}, gated.y, p.matrices[0].n_out,
                  p.input.n_tokens, stream);
}

size_t mixture_workspace(const Mixture& m) {
    return is_vector(m) ? gemv::Handover(m, nullptr).bytes : gemm::Dispatch(m, nullptr).bytes;
}

void launch_experts_up(const Mixture& m, void* workspace, void* stream) {
    if (is_vector(m)) return gemv::experts_up(m, gemv::Handover(m, workspace), stream);
    gemm::experts_up(m, gemm::Dispatch(m, workspace), stream);
}

void launch_experts_down(const Mixture& m, void* workspace, void* stream) {
    if (is_vector(m)) return gemv::experts_down(m, gemv::Handover(m, workspace), stream);
    gemm::experts_down(m, gemm::Dispatch(m, workspace), stream);
}

}  // namespace qn::cuda
