// The experts' kernel for few tokens of each.
#include "ops/cuda/products/matrix/experts.cuh"

namespace qn::cuda::gemm {

void launch_narrow_experts(const ExpertJob& job, const Grid& grid, void* stream) {
    launch(experts::kernel<kNarrowTile>, grid, stream, job);
}

}  // namespace qn::cuda::gemm
