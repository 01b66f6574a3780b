// The experts' kernel for many tokens of each.
#include "ops/cuda/products/matrix/experts.cuh"

namespace qn::cuda::gemm {

void launch_wide_experts(const ExpertJob& job, const Grid& grid, void* stream) {
    launch(experts::kernel<kWideTile>, grid, stream, job);
}

}  // namespace qn::cuda::gemm
