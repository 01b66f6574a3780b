// The experts' first phase for a few tokens. A block takes some rows of gate and up of one slot.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

__global__ void __launch_bounds__(kWarp)
    choose_kernel(const __grid_constant__ Mixture m, Choice* choices) {
    start_next_grid();
    wait_for_inputs();
    const Choice choice = fill_slots(m, int(blockIdx.x));
    if (lane_index() < m.n_slots()) choices[blockIdx.x * m.n_slots() + lane_index()] = choice;
}

__global__ void __launch_bounds__(kMaxTeamWarps* kWarp, 2)
    experts_up_kernel(const __grid_constant__ Mixture m, const __grid_constant__ ExpertPlan plan,
                      const __grid_constant__ Handover h) {
    const ProductInput& in = m.input;
    const Layout& layout = plan.layout;
    const Block block(layout);
    const int slot = int(blockIdx.y), token = int(blockIdx.z), kind = slot == m.n_used;
    const int first_row = int(blockIdx.x) * (layout.n_tiles() / 2) * plan.tile_rows;

    // Tiles of gate and of up alternate. All but their expert is known before the wait.
    block.prepare(in.books);
    if (block.warp() == 0) {
        const int i = lane_index(), row = first_row + i / 2 * plan.tile_rows;
        const Matrix& matrix = i % 2 ? m.up[kind] : m.gate[kind];
        if (i < layout.n_tiles()) {
            block.describe(i, matrix, plan.pitches[i % 2][kind], i * plan.tile_bytes, 0, row,
                           plan.tile_rows, slot * m.gate[Mixture::kRouted].n_out + row);
        }
        if (kind == Mixture::kRouted) {
            const int64_t stride = matrix.expert_bytes;
            wait_for_inputs();
            // A slot ranks only as far as it needs, so the first ones keep memory busy meanwhile.
            const int expert =
                h.choices ? h.choices[token * m.n_slots() + slot].expert
                          : __shfl_sync(kAllLanes, rank_experts(m, token, slot + 1).expert, slot);
            if (i < layout.n_tiles()) block.tile(i).rows += expert * stride;
        }
    }
    __syncthreads();

    block.multiply({in.x[token], 0, 1, in.norm}, [] {
        wait_for_inputs();
        start_next_grid();  // only now: the second phase reads the choice before its own wait
    });

    const int row = int(threadIdx.x % kTileRows);
#pragma unroll 1
    for (int k = int(threadIdx.x / kTileRows); 2 * k < layout.n_tiles();
         k += 2 * layout.n_warps()) {
        const Tile& tile = block.tile(2 * k);
        if (row >= tile.n_rows) continue;
        const bool two = layout.n_teams == 2;
        const float2 gate = block.totals(0, two ? k : 2 * k, 0, row),
                     up = block.totals(0, two ? k : 2 * k + 1, two, row);
        const float factor = rms_factor(gate.y, tile.n_in, in.eps);
        h.hidden[token * h.stride + tile.output + row] = silu(factor * gate.x) * factor * up.x;
    }
}

}  // namespace

void experts_up(const Mixture& m, const Handover& h, void* stream) {
    const unsigned n_tokens = m.input.n_tokens;
    if (h.choices) launch(choose_kernel, {n_tokens, kWarp}, stream, m, h.choices);
    const ExpertPlan plan = ExpertPlan::up(m);
    const int width = std::max(m.gate[0].n_out, m.gate[1].n_out);
    const dim3 blocks(ceil_div(width, plan.layout.n_tiles() / 2 * plan.tile_rows), m.n_slots(),
                      n_tokens);
    launch(experts_up_kernel, {blocks, plan.layout.n_warps() * kWarp, plan.shared_bytes}, stream, m,
           plan, h);
}

}  // namespace qn::cuda::gemv
