// Projections of a few tokens.
#include "ops/cuda/products/vector/finish.cuh"

namespace qn::cuda::gemv {
namespace {

// Tokens are the grid's fastest dimension, so that all but one find the rows in L2.
__global__ void __launch_bounds__((kMaxWarps + 1) * kWarp, 1)
    project_kernel(const __grid_constant__ Projection p, const __grid_constant__ ProjectPlan plan) {
    start_next_grid();
    const int token = int(blockIdx.x), index = int(blockIdx.y + blockIdx.z * gridDim.y);
    if (index >= plan.blocks.size()) return;
    const int which = plan.blocks.matrix_of(index);
    const int first_row = (index - plan.blocks.first(which)) * plan.block_rows[which];
    const Strip strip{p.matrices[which], plan.tilings[which], 0, first_row, plan.block_rows[which]};
    const ProductInput& in = p.input;
    const Block block(plan.layout, in.books);
    if (!block.is_helper()) {
        return block.multiply<1, true>(strip, {in.x[token], in.norm, 0, 0},
                                       [] { wait_for_inputs(); });
    }

    // A lane finishes two rows.
    const Finisher finisher(block, strip.n_rows(), in, p.matrices[0].n_in);
    const int row = lane_index();
    const bool has_first = row < finisher.n_rows, has_second = row + kWarp < finisher.n_rows;
    float* const out = opaque_pointer(p.y[token] + p.offsets[which] + first_row + row);
    const float scale = uniform(strip.matrix.scale);
    float2 residuals = {};
    block.serve(strip, [&] {
        wait_for_inputs();
        if (p.residual.data && has_first) residuals.x = p.residual[token][first_row + row];
        if (p.residual.data && has_second) residuals.y = p.residual[token][first_row + row + kWarp];
    });
    const float2 total = finisher.totals(has_first ? row : 0, has_second ? row + kWarp : 0);
    if (has_first) out[0] = residuals.x + scale * total.x;
    if (has_second) out[kWarp] = residuals.y + scale * total.y;
}

}  // namespace

void project(const Projection& p, void* stream) {
    const ProjectPlan plan(p);
    const int depth = ceil_div(plan.blocks.size(), kMaxGridHeight);
    const dim3 blocks(p.input.n_tokens, ceil_div(plan.blocks.size(), depth), depth);
    launch(project_kernel, plan.layout.grid(blocks), stream, p, plan);
}

}  // namespace qn::cuda::gemv
