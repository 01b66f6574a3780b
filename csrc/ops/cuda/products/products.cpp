// Picks the form of each product.
#include "ops/cuda/products/products.h"

#include <algorithm>

#include "ops/cuda/products/matrix/gemm.h"
#include "ops/cuda/products/slab/slab.h"
#include "ops/cuda/products/vector/gemv.h"

namespace qn::cuda {
namespace {

enum class Form { vector, slab, matrix };

Form form_of(const Projection& p) {
    const int n_tokens = p.input.n_tokens;
    const Matrix& first = p.matrices[0];
    if (n_tokens == 1) return Form::vector;
    // The slab form decodes the weights anew for every 16 tokens.
    const int most_tokens = current_gpu().has_wgmma ? 32 : 48;
    if (first.quantized || p.width() > kRouterRows)
        return n_tokens <= most_tokens ? Form::slab : Form::matrix;
    // The vector form repeats its work for each token, but it gives a few rows more blocks.
    constexpr int64_t kFewProducts = 17 << 18;
    if (n_tokens <= slab::kGroup && int64_t(first.n_in) * p.width() * n_tokens <= kFewProducts)
        return Form::vector;
    return n_tokens <= slab::kMaxTokens ? Form::slab : Form::matrix;
}

// With bulk copies the vector form's two phases overlap. While few experts are chosen twice, that
// saves more than fetching those just once: the more so where memory outruns the slab form.
Form form_of(const Mixture& m) {
    constexpr double kSlabBandwidth = 28e9;  // of a multiprocessor
    const Gpu& gpu = current_gpu();
    const int most_choices = m.n_experts / (gpu.bandwidth > kSlabBandwidth * gpu.n_sms ? 3 : 4);
    const int most_tokens = gpu.has_bulk_copy ? std::max(most_choices / m.n_used, 6) : 1;
    if (m.input.n_tokens <= most_tokens) return Form::vector;
    return slab::ExpertPlan::suits(m) ? Form::slab : Form::matrix;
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
    const Form form = form_of(p);
    if (form == Form::vector) return 0;
    return form == Form::slab ? slab::ProjectPlan(p, false, nullptr).bytes
                              : gemm::workspace_bytes(p);
}

void launch_projection(const Projection& p, void* workspace, void* stream) {
    const Form form = form_of(p);
    if (form == Form::vector) return gemv::project(p, stream);
    if (form == Form::slab) return slab::project(slab::ProjectPlan(p, false, workspace), stream);
    gemm::project(p, workspace, stream);
}

size_t gated_workspace(const GatedProjection& gated) {
    if (form_of(gated) == Form::slab) return slab::ProjectPlan(gated, true, nullptr).bytes;
    Carver carver(nullptr);
    const Projection p = ungated(gated, carver);
    return carver.used() + projection_workspace(p);
}

void launch_gated(const GatedProjection& gated, void* workspace, void* stream) {
    if (form_of(gated) == Form::slab)
        return slab::project(slab::ProjectPlan(gated, true, workspace), stream);
    Carver carver(workspace);
    const Projection p = ungated(gated, carver);
    launch_projection(p, carver.take<char>(0), stream);
    launch_swiglu(p.y, {p.y.data + p.offsets[1], p.y.stride}, {}, gated.y, p.matrices[0].n_out,
                  p.input.n_tokens, stream);
}

size_t mixture_workspace(const Mixture& m) {
    const Form form = form_of(m);
    if (form == Form::vector) return gemv::Handover(m, nullptr).bytes;
    return form == Form::slab ? slab::ExpertPlan(m, nullptr).bytes
                              : gemm::Dispatch(m, nullptr).bytes;
}

void launch_experts_up(const Mixture& m, void* workspace, void* stream) {
    const Form form = form_of(m);
    if (form == Form::vector) return gemv::experts_up(m, gemv::Handover(m, workspace), stream);
    if (form == Form::slab) return slab::experts_up(m, slab::ExpertPlan(m, workspace), stream);
    gemm::experts_up(m, gemm::Dispatch(m, workspace), stream);
}

void launch_experts_down(const Mixture& m, void* workspace, void* stream) {
    const Form form = form_of(m);
    if (form == Form::vector) return gemv::experts_down(m, gemv::Handover(m, workspace), stream);
    if (form == Form::slab) return slab::experts_down(m, slab::ExpertPlan(m, workspace), stream);
    gemm::experts_down(m, gemm::Dispatch(m, workspace), stream);
}

}  // namespace qn::cuda
