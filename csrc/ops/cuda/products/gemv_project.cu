// Projections of a few tokens. A block takes some rows of one matrix.
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 16;

struct Plan {
    Layout layout;
    int first_block[Projection::kMaxMatrices];
    int block_rows[Projection::kMaxMatrices];
};

__global__ void __launch_bounds__(kMaxWarps* kWarp, 2)
    project_kernel(const __grid_constant__ Projection p, const __grid_constant__ Plan plan) {
    start_next_grid();
    const Layout& layout = plan.layout;
    const ProductInput& in = p.input;
    int which = 0;
#pragma unroll
    for (int i = 1; i < Projection::kMaxMatrices; ++i) {
        which += int(blockIdx.x) >= plan.first_block[i];
    }
    const Matrix& matrix = p.matrices[which];
    const int n_rows = plan.block_rows[which], warp = uniform_warp_index();
    const int first_row = (int(blockIdx.x) - plan.first_block[which]) * n_rows;

    // Warp t finishes token t, and the warps that follow further rows.
    const int token = warp % in.n_tokens, row = warp / in.n_tokens * kWarp + lane_index();
    const bool finishes = row < n_rows && first_row + row < matrix.n_out;
    float residual = 0;
    const Task task{matrix,         0,         first_row,   n_rows,      warp,
                    layout.n_warps, in.x.data, in.x.stride, in.n_tokens, in.norm};
    run(task, layout, warp, layout.stage(in.books), [&] {
        wait_for_inputs();
        if (p.residual.data && finishes) residual = p.residual[token][first_row + row];
    });

    if (!finishes) return;
    const float2 total = layout.totals(0, layout.n_warps, token, row);
    const float factor = in.norm ? rms_factor(total.y, matrix.n_in, in.eps) : 1;
    p.y[token][p.offsets[which] + first_row + row] = residual + factor * total.x;
}

Plan make_plan(const Projection& p, int wanted_rows, int most_warps) {
    const int n_chunks = p.matrices[0].n_chunks(), n_tokens = p.input.n_tokens;
    const int n_warps = std::max(even_warps(n_chunks, most_warps), n_tokens);
    const int depth = n_chunks > n_warps ? knob("P_DEPTH", 2) : 1;
    // Small blocks leave room for the kernels before and after to be resident too.
    const int budget = knob("P_KB", 68) * 1024;
    Plan plan{};
    int n_blocks = 0, largest_buffer = 0, most_rows = 0;
    for (int i = 0; i < Projection::kMaxMatrices; ++i) {
        plan.first_block[i] = n_blocks;
        if (i >= p.n_matrices) continue;
        const Matrix& m = p.matrices[i];
        const int tile = m.quantized ? kTileRows : kFloatTileRows;
        const int limit =
            std::min(budget / (n_warps * depth * m.pitch), n_warps / n_tokens * kWarp);
        const int rows = tile * std::max(1, std::min(ceil_div(wanted_rows, tile), limit / tile));
        plan.block_rows[i] = rows;
        n_blocks += ceil_div(m.n_out, rows);
        largest_buffer = std::max(largest_buffer, buffer_bytes(m, rows));
        most_rows = std::max(most_rows, rows);
    }
    plan.layout = Layout(n_warps, depth, largest_buffer, most_rows, n_tokens);
    const bool fits = plan.layout.bytes(p.input.books) <= current_gpu().shared_bytes;
    return fits || most_warps == 1 ? plan : make_plan(p, wanted_rows, most_warps / 2);
}

}  // namespace

void project(const Projection& p, void* stream) {
    int n_rows = 0;
    for (const Matrix& m : p.matrices) n_rows += m.n_out;
    const int wanted = ceil_div(n_rows, knob("P_PER_SM", 2) * current_gpu().n_sms);
    const Plan plan =
        make_plan(p, wanted, wanted <= kTileRows ? knob("P_WARPS", kMaxWarps) : kMaxWarps / 2);
    const int last = p.n_matrices - 1;
    const unsigned n_blocks =
        plan.first_block[last] + ceil_div(p.matrices[last].n_out, plan.block_rows[last]);
    launch(project_kernel,
           {n_blocks, plan.layout.n_warps * kWarp, plan.layout.bytes(p.input.books)}, stream, p,
           plan);
}

}  // namespace qn::cuda::gemv
