// The experts' first phase for a few tokens. A block takes some rows of gate and up of one slot.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/vector/finish.cuh"

namespace qn::cuda::gemv {
namespace {

__global__ void __launch_bounds__((kMaxWarps + 1) * kWarp, 1)
    experts_up_kernel(const __grid_constant__ Mixture m, const __grid_constant__ ExpertPlan plan,
                      const __grid_constant__ Handover h) {
    // Blocks start in the order of their rows, so that L2 serves an expert that several tokens
    // chose. The shared expert's come first: they need no choice, and soon make room for others.
    const int routed_slot = int(blockIdx.y) - (int(gridDim.y) - m.n_used), token = int(blockIdx.x);
    const int kind = routed_slot < 0, slot = routed_slot < 0 ? m.n_used : routed_slot;
    const int part = int(blockIdx.z + (routed_slot < 0 ? blockIdx.y * gridDim.z : 0));
    const int first_row = part * plan.block_rows[kind];
    if (first_row >= m.gate[kind].n_out) return;
    const auto strip_of = [&](int team) {
        return Strip{
            (team ? m.up : m.gate)[kind], plan.tilings[team][kind],
            team * plan.team_bytes,       first_row,
            plan.block_rows[kind],        plan.layout.n_teams == 1 ? m.up[kind].data : nullptr};
    };
    const int up_sums = strip_of(0).padded_rows();
    const auto wait = [] {
        wait_for_inputs();
        start_next_grid();  // only now: the second phase reads the choice before its own wait
    };
    const Block block(plan.layout, m.input.books);
    if (!block.is_helper()) {
        const Task task{m.input.x[token], m.input.norm, block.team() * up_sums, 0};
        return block.multiply<1, true>(strip_of(block.team()), task, wait);
    }

    const auto choose = [&] {
        const float* const logits = opaque_pointer(m.logits[token]);
        // Even the shared expert waits: its weights would hold up the router, and have time enough.
        wait();
        if (kind == Mixture::kShared) return 0;
        if (h.choices) return h.choices[token * m.n_slots() + slot].expert;
        return Logits(logits, m.n_experts).rank(slot + 1, block.shortlist())[slot].expert;
    };
    const Finisher finisher(block, strip_of(0).n_rows(), m.input, m.gate[0].n_in);
    float* const out = opaque_pointer(h.hidden + token * h.stride +
                                      slot * m.gate[Mixture::kRouted].n_out + first_row);
    int expert = 0;
    float2 scales;
    block.serve(
        strip_of, [&] { return expert = choose(); },
        [&] { scales = make_float2(m.gate[kind].scale_of(expert), m.up[kind].scale_of(expert)); });
#pragma unroll 1
    for (int row = lane_index(); row < finisher.n_rows; row += kWarp) {
        const float2 total = finisher.totals(row, up_sums + row);
        out[row] = silu(scales.x * total.x) * (scales.y * total.y);
    }
}

}  // namespace

void experts_up(const Mixture& m, const Handover& h, void* stream) {
    const unsigned n_tokens = m.input.n_tokens;
    if (h.choices) launch_choice(m, h.choices, stream);
    const ExpertPlan plan = ExpertPlan::up(m);
    const auto n_parts = [&](int kind) {
        return ceil_div(m.gate[kind].n_out, plan.block_rows[kind]);
    };
    const int width = n_parts(Mixture::kRouted);
    const dim3 blocks(n_tokens, ceil_div(n_parts(Mixture::kShared), width) + m.n_used, width);
    launch(experts_up_kernel, plan.layout.grid(blocks, !h.choices), stream, m, plan, h);
}

}  // namespace qn::cuda::gemv
