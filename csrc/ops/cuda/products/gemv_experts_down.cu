// The experts' second phase for a few tokens. A block takes one tile of rows from every slot of one
// token, and adds them up.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 32;

__global__ void __launch_bounds__(kMaxWarps* kWarp, 1)
    experts_down_kernel(const __grid_constant__ Mixture m, const __grid_constant__ ExpertPlan plan,
                        const __grid_constant__ Handover h) {
    const Layout& layout = plan.layout;
    const Block block(layout);
    const int token = int(blockIdx.y), first_row = int(blockIdx.x) * plan.tile_rows;
    const int lane = lane_index();

    // The first phase let this grid start only once the choice could be read, so the weights'
    // journey overlaps with that phase.
    block.prepare(m.input.books);
    if (block.warp() == 0) {
        const int n_slots = layout.n_teams, kind = lane == m.n_used;
        const Choice choice =
            h.choices ? read_choice(h.choices + token * n_slots + min(lane, n_slots - 1))
                      : fill_slots(m, token);
        if (lane < n_slots) {
            block.describe(lane, m.down[kind], plan.pitches[0][kind], lane * plan.tile_bytes,
                           choice.expert, first_row, plan.tile_rows, __float_as_int(choice.value));
        }
    }
    __syncthreads();

    const int row = lane % kTileRows;
    const bool finishes = int(threadIdx.x) < block.tile(0).n_rows;
    const float* x = h.hidden + token * h.stride + block.team() * m.down[Mixture::kRouted].n_in;
    block.multiply({x, 0, 1, nullptr, __int_as_float(block.tile(block.team()).output)}, [&] {
        start_next_grid();
        wait_for_inputs();
        if (finishes) cp_async<4>(block.residual(0, 0, row), m.residual[token] + first_row + row);
        cp_async_commit();
    });

    if (block.warp() > 0) return;
    const float* sums = block.sums(0, 0, 0) + lane;  // two warps' at a time
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kMaxWarps; i += 2) {
        if (i + lane / kTileRows < layout.n_warps()) sum += sums[i * kTileRows];
    }
    sum += __shfl_xor_sync(kAllLanes, sum, kTileRows);
    cp_async_wait();
    if (finishes) m.y[token][first_row + row] = *block.residual(0, 0, row) + sum;
}

}  // namespace

void experts_down(const Mixture& m, const Handover& h, void* stream) {
    const ExpertPlan plan = ExpertPlan::down(m);
    const dim3 blocks(ceil_div(m.down[0].n_out, plan.tile_rows), m.input.n_tokens);
    launch(experts_down_kernel, {blocks, plan.layout.n_warps() * kWarp, plan.shared_bytes}, stream,
           m, plan, h);
}

}  // namespace qn::cuda::gemv
