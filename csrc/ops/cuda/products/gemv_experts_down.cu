// The experts' second phase for a few tokens. A block takes the same rows from every slot of one
// token, and all add to the same sums.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

__global__ void __launch_bounds__((kMaxWarps + 1) * kWarp, 1)
    experts_down_kernel(const __grid_constant__ Mixture m, const __grid_constant__ ExpertPlan plan,
                        const __grid_constant__ Handover h) {
    start_next_grid();
    const Layout& layout = plan.layout;
    const int token = int(blockIdx.y), first_row = int(blockIdx.x) * plan.block_rows[0];
    const auto strip_of = [&](int slot) {
        const int kind = slot == m.n_used;
        return Strip{m.down[kind], plan.stagings[0][kind], slot * plan.team_bytes, first_row,
                     plan.block_rows[0]};
    };
    const Block block(layout, m.input.books);
    float* const slot_weights = block.terms(-1);  // as there is no norm
    if (!block.is_helper()) {
        const int slot = block.team();
        const float* x = h.hidden + token * h.stride + slot * m.down[Mixture::kRouted].n_in;
        const Task task{x, nullptr, 0, slot * layout.segment_chunks(), slot_weights + slot};
        return block.multiply<kWarpChunks, false>(strip_of(slot), task, [] { wait_for_inputs(); });
    }

    // The first phase let this grid start only once the choice could be read, so the weights'
    // journey overlaps with that phase.
    const int lane = lane_index(), n_slots = layout.n_teams;
    const auto choose = [&] {
        const Choice choice =
            h.choices ? read_choice(h.choices + token * n_slots + min(lane, n_slots - 1))
                      : fill_slots(m, token, block.shortlist());
        if (lane < n_slots) slot_weights[lane] = choice.value;
        return choice.expert;
    };

    const Finisher finisher(block, strip_of(0).n_rows(), {}, 0);
    const bool finishes = lane < finisher.n_rows;
    float *out = opaque_pointer(m.y[token] + first_row + lane), residual = 0;
    block.serve(strip_of, choose, [&] {
        wait_for_inputs();
        if (finishes) residual = m.residual[token][first_row + lane];
    });
    if (finishes) *out = residual + finisher.totals(lane, lane).x;
}

}  // namespace

void experts_down(const Mixture& m, const Handover& h, void* stream) {
    const ExpertPlan plan = ExpertPlan::down(m);
    const dim3 blocks(ceil_div(m.down[0].n_out, plan.block_rows[0]), m.input.n_tokens);
    launch(experts_down_kernel, plan.layout.grid(blocks, !h.choices), stream, m, plan, h);
}

}  // namespace qn::cuda::gemv
