// The experts' second phase for a few tokens. A block takes the same rows from every slot of one
// token, and all add to the same sums.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/vector/finish.cuh"

namespace qn::cuda::gemv {
namespace {

__global__ void __launch_bounds__((kMaxWarps + 1) * kWarp, 1)
    experts_down_kernel(const __grid_constant__ Mixture m, const __grid_constant__ ExpertPlan plan,
                        const __grid_constant__ Handover h) {
    // The first phase let this grid start only once the choice could be read, so the weights'
    // journey overlaps with that phase. Any later, this read would queue behind that phase's
    // weights.
    Scores scores{};
    if (warp_index() == 0 && !h.choices) scores = Scores::load(m, 0);
    start_next_grid();
    const Layout& layout = plan.layout;
    const int token = int(blockIdx.y), first_row = int(blockIdx.x) * plan.block_rows[0];
    const auto strip_of = [&](int slot) {
        const int kind = slot == m.n_used;
        return Strip{m.down[kind], plan.tilings[0][kind], slot * plan.team_bytes, first_row,
                     plan.block_rows[0]};
    };
    const Block block(layout, m.input.books);
    float* const slot_weights = block.terms(-1);  // as there is no norm
    if (!block.is_helper()) {
        const int slot = block.team();
        const float* x = h.hidden + token * h.stride + slot * m.down[Mixture::kRouted].n_in;
        const Task task{x, nullptr, 0, slot * layout.segment_chunks(), slot_weights + slot};
        return block.multiply<kWarpChunks, false>(strip_of(slot), task, [&] {
            block.share_factors();
            wait_for_inputs();
        });
    }

    const int lane = lane_index(), n_slots = layout.n_teams;
    const auto choose = [&] {
        const Choice choice =
            h.choices ? read_choice(h.choices + token * n_slots + min(lane, n_slots - 1))
                      : fill_slots(m, scores, block.shortlist());
        if (lane < n_slots)
            slot_weights[lane] = choice.value * m.down[lane == m.n_used].scale_of(choice.expert);
        block.share_factors();
        return choice.expert;
    };

    const Finisher finisher(block, strip_of(0).n_rows(), {}, 0);
    float* const out = opaque_pointer(m.y[token] + first_row);
    block.serve(strip_of, choose, [&] {
        wait_for_inputs();
        for (int row = lane; row < finisher.n_rows; row += kWarp)
            cp_async<4>(&finisher.spare(row), m.residual[token] + first_row + row);
        cp_async_commit();
    });
    cp_async_wait();
#pragma unroll 1
    for (int row = lane; row < finisher.n_rows; row += kWarp)
        out[row] = finisher.spare(row) + finisher.totals(row, row).x;
}

}  // namespace

void experts_down(const Mixture& m, const Handover& h, void* stream) {
    const ExpertPlan plan = ExpertPlan::down(m);
    const dim3 blocks(ceil_div(m.down[0].n_out, plan.block_rows[0]), m.input.n_tokens);
    launch(experts_down_kernel, plan.layout.grid(blocks, !h.choices), stream, m, plan, h);
}

}  // namespace qn::cuda::gemv
