// Picks the form of each product.
#include "ops/cuda/products/products.h"

#include "ops/cuda/products/gemm.h"
#include "ops/cuda/products/gemv.h"

namespace qn::cuda {
namespace {

// The vector form repeats its work for each token. But it saves two launches, and those are most of
// the time of a small matrix.
bool is_vector(const Projection& p) {
    constexpr int64_t kFewProducts = 56 << 20;
    int64_t n_weights = 0;
    for (const Matrix& m : p.matrices) n_weights += int64_t(m.n_in) * m.n_out;
    const int n_tokens = p.input.n_tokens;
    return n_tokens == 1 || (n_tokens <= 8 && n_tokens * n_weights <= kFewProducts);
}

// The vector form reads an expert once for each of its tokens, which few tokens seldom share.
bool is_vector(const Mixture& m) {
    const int n_tokens = m.input.n_tokens;
    return n_tokens <= (2 * n_tokens * m.n_used <= m.n_experts ? 16 : 4);
}

}  // namespace

size_t projection_workspace(const Projection& p) {
    return is_vector(p) ? 0 : gemm::Partition(p, nullptr).bytes;
}

void launch_projection(const Projection& p, void* workspace, void* stream) {
    is_vector(p) ? gemv::project(p, stream)
                 : gemm::project(p, gemm::Partition(p, workspace), stream);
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
