// The experts' first phase for a few tokens. A block takes some rows of one slot: half of its warps
// those of gate, and the other half those of up.
#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 16;

__global__ void __launch_bounds__(kMaxWarps* kWarp, 2)
    experts_up_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Layout layout,
                      int n_rows, float* hidden) {
    const ProductInput& in = m.input;
    const int slot = int(blockIdx.y), token = int(blockIdx.z), kind = slot == m.n_used;
    const int first_row = int(blockIdx.x) * n_rows, warp = uniform_warp_index();
    // A block that ends has let the second phase start, which must not be before this wait.
    if (first_row >= m.gate[kind].n_out) return wait_for_inputs();

    const Codebooks* books = layout.stage(in.books);
    int expert = 0;
    if (kind == Mixture::kRouted) {
        wait_for_inputs();
        // A slot ranks only as far as it needs, so the first ones keep memory busy meanwhile.
        if (warp == 0) {
            const Choice choice = rank_experts(m, token, slot + 1);
            if (lane_index() == slot) at<int>(layout.slots()) = choice.expert;
        }
        __syncthreads();
        expert = at<int>(layout.slots());
    }

    const int half = layout.n_warps / 2, side = warp >= half;
    const Task task{side ? m.up[kind] : m.gate[kind],
                    expert,
                    first_row,
                    n_rows,
                    warp - side * half,
                    half,
                    in.x[token],
                    0,
                    1,
                    in.norm};
    run(task, layout, warp, books, [] {
        wait_for_inputs();
        start_next_grid();  // only now: the second phase reads the logits before its own wait
    });

    const int row = int(threadIdx.x);
    if (row >= n_rows || first_row + row >= m.gate[kind].n_out) return;
    const float2 gate = layout.totals(0, half, 0, row), up = layout.totals(half, half, 0, row);
    const float factor = rms_factor(gate.y, m.gate[0].n_in, in.eps);
    hidden[token * hidden_width(m) + slot * m.gate[Mixture::kRouted].n_out + first_row + row] =
        silu(factor * gate.x) * factor * up.x;
}

}  // namespace

void experts_up(const Mixture& m, float* hidden, void* stream) {
    const int n_chunks = m.gate[0].n_chunks();
    int n_rows = m.gate[0].quantized ? knob("U_ROWS", 2 * kTileRows) : kFloatTileRows,
        half = knob("U_WARPS", kMaxWarps) / 2;
    const auto plan = [&] {
        int bytes = 0;
        for (const Matrix& w : {m.gate[0], m.up[0], m.gate[1], m.up[1]}) {
            bytes = std::max(bytes, buffer_bytes(w, n_rows));
        }
        return Layout(2 * even_warps(n_chunks, half), n_chunks > half ? 2 : 1, bytes, n_rows, 1);
    };
    const size_t budget = std::min<size_t>(current_gpu().shared_bytes, knob("U_KB", 130) * 1024);
    while (plan().bytes(m.input.books) > budget) {
        n_rows > kTileRows ? n_rows -= kTileRows : half > 1 ? half /= 2 : n_rows /= 2;
    }
    const Layout layout = plan();
    const int width = std::max(m.gate[0].n_out, m.gate[1].n_out);
    const dim3 blocks(ceil_div(width, n_rows), m.n_slots(), m.input.n_tokens);
    launch(experts_up_kernel, {blocks, layout.n_warps * kWarp, layout.bytes(m.input.books)}, stream,
           m, layout, n_rows, hidden);
}

}  // namespace qn::cuda::gemv
