// The experts' first phase for a few tokens. A block takes some rows of gate and up of one slot.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

__global__ void __launch_bounds__(kWarp)
    choose_kernel(const __grid_constant__ Mixture m, Choice* choices) {
    __shared__ Shortlist shortlist;
    start_next_grid();
    wait_for_inputs();
    const Choice choice = fill_slots(m, int(blockIdx.x), shortlist);
    if (lane_index() < m.n_slots()) choices[blockIdx.x * m.n_slots() + lane_index()] = choice;
}

__global__ void __launch_bounds__((kMaxWarps + 1) * kWarp, 1)
    experts_up_kernel(const __grid_constant__ Mixture m, const __grid_constant__ ExpertPlan plan,
                      const __grid_constant__ Handover h) {
    const int slot = int(blockIdx.y), token = int(blockIdx.z), kind = slot == m.n_used;
    const int first_row = int(blockIdx.x) * plan.block_rows;
    const int up_sums = round_up(plan.block_rows, kTileRows);
    const auto strip_of = [&](int team) {
        return Strip{(team ? m.up : m.gate)[kind], plan.stagings[team][kind],
                     team * plan.team_bytes, first_row, plan.block_rows};
    };
    const auto wait = [] {
        wait_for_inputs();
        start_next_grid();  // only now: the second phase reads the choice before its own wait
    };
    const Block block(plan.layout, m.input.books);
    if (!block.is_helper()) {
        const Task task{m.input.x[token], m.input.norm, block.team() * up_sums, 0};
        return block.multiply<kWarpChunks, true>(strip_of(block.team()), task, wait);
    }

    const auto choose = [&] {
        if (kind == Mixture::kShared) return 0;
        const float* logits = m.logits[token];
        wait();
        if (h.choices) return h.choices[token * m.n_slots() + slot].expert;
        return __shfl_sync(
            kAllLanes, rank_experts(logits, m.n_experts, slot + 1, block.shortlist()).expert, slot);
    };
    block.serve(strip_of, choose, wait);

    float* out = h.hidden + token * h.stride + slot * m.gate[Mixture::kRouted].n_out + first_row;
#pragma unroll
    for (int i = 0; i < 2 * kWarp; i += kWarp) {
        const int row = i + lane_index();
        if (row >= strip_of(0).n_rows()) return;
        const float3 total = block.totals(block.terms(row), block.terms(up_sums + row));
        const float factor = rms_factor(total.z, m.gate[0].n_in, m.input.eps);
        out[row] = silu(factor * total.x) * factor * total.y;
    }
}

}  // namespace

void experts_up(const Mixture& m, const Handover& h, void* stream) {
    const unsigned n_tokens = m.input.n_tokens;
    if (h.choices) launch(choose_kernel, {n_tokens, kWarp}, stream, m, h.choices);
    const ExpertPlan plan = ExpertPlan::up(m);
    const int width = std::max(m.gate[0].n_out, m.gate[1].n_out);
    const dim3 blocks(ceil_div(width, plan.block_rows), m.n_slots(), n_tokens);
    launch(experts_up_kernel, plan.layout.grid(blocks, !h.choices), stream, m, plan, h);
}

}  // namespace qn::cuda::gemv
