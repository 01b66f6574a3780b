// The experts' second phase for a few tokens. A block takes some rows of one token, and has a warp
// or two for each slot.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 32;

__global__ void __launch_bounds__(kMaxWarps* kWarp, 1)
    experts_down_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Layout layout,
                        int n_rows, int slot_warps, const float* hidden) {
    const int token = int(blockIdx.y), first_row = int(blockIdx.x) * n_rows;
    const int warp = uniform_warp_index(), slot = warp / slot_warps;

    // The first phase let this grid start only once the logits were complete, so the choice and
    // the weights' journey overlap with that phase.
    const Codebooks* books = layout.stage(m.input.books);
    Choice* slots = &at<Choice>(layout.slots());
    if (warp == 0) slots[lane_index()] = fill_slots(m, token);
    __syncthreads();

    // Eight lanes finish a row.
    const int row = int(threadIdx.x / 8);
    const bool finishes = row < n_rows && first_row + row < m.down[0].n_out;
    float residual = 0;
    const float* h = hidden + token * hidden_width(m) + slot * m.down[Mixture::kRouted].n_in;
    const Task task{m.down[slot == m.n_used],
                    slots[slot].expert,
                    first_row,
                    n_rows,
                    warp % slot_warps,
                    slot_warps,
                    h,
                    0,
                    1,
                    nullptr};
    run(task, layout, warp, books, [&] {
        start_next_grid();
        wait_for_inputs();
        if (finishes) residual = m.residual[token][first_row + row];
    });

    float sum = 0;
#pragma unroll
    for (int i = 0; i < kMaxWarps; i += 8) {
        const int other = i + lane_index() % 8;
        if (!finishes || other >= layout.n_warps) continue;
        sum += slots[other >> (slot_warps - 1)].value * layout.totals(other, 1, 0, row).x;
    }
    sum = warp_sum<8>(sum);
    if (finishes && lane_index() % 8 == 0) m.y[token][first_row + row] = residual + sum;
}

}  // namespace

void experts_down(const Mixture& m, const float* hidden, void* stream) {
    const int n_chunks = std::max(m.down[0].n_chunks(), m.down[1].n_chunks());
    int slot_warps = n_chunks > 1 && 2 * m.n_slots() <= knob("D_WARPS", 12) ? 2 : 1;
    int depth = n_chunks > slot_warps ? 2 : 1;
    int n_rows = std::min(m.down[0].quantized ? knob("D_ROWS", kTileRows) : kFloatTileRows,
                          4 * slot_warps * m.n_slots());
    const auto plan = [&] {
        const int bytes =
            std::max(buffer_bytes(m.down[0], n_rows), buffer_bytes(m.down[1], n_rows));
        return Layout(slot_warps * m.n_slots(), depth, bytes, n_rows, 1);
    };
    while (plan().bytes(m.input.books) > current_gpu().shared_bytes && n_rows > 1) {
        depth > 1 ? depth = 1 : slot_warps > 1 ? slot_warps = 1 : n_rows /= 2;
    }
    const Layout layout = plan();
    const dim3 blocks(ceil_div(m.down[0].n_out, n_rows), m.input.n_tokens);
    launch(experts_down_kernel, {blocks, layout.n_warps * kWarp, layout.bytes(m.input.books)},
           stream, m, layout, n_rows, slot_warps, hidden);
}

}  // namespace qn::cuda::gemv
