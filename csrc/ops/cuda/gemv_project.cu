// Projections of a few tokens. A block takes some rows of one matrix.
#include "ops/cuda/gemv.cuh"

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
    for (int i = 1; i < Projection::kMaxMatrices; ++i)
        which += int(blockIdx.x) >= plan.first_block[i];
    const Matrix& matrix = p.matrices[which];
    const int first_row = (int(blockIdx.x) - plan.first_block[which]) * plan.block_rows[which];
    const Strip strip(matrix, 0, first_row, plan.block_rows[which]);
    const int n_rows = strip.n_rows;  // a token's sums are these, then its sum of squares

    // Weights don't depend on the previous kernel, so load them before waiting for it.
    Values norm{};
    const auto fetch = [&](int chunk) {
        strip.stage(chunk, layout.weights());
        cp_async_commit();
        if (in.norm) norm = Values::load(in.norm, matrix.n_in, chunk);
    };
    int chunk = warp_index();
    fetch(chunk);
    const Codebooks* books = layout.prepare(in.books);
    const int token = int(threadIdx.x) / n_rows, row = int(threadIdx.x) % n_rows;
    wait_for_inputs();

    float residual = 0;
    if (p.residual.data && token < in.n_tokens)
        residual = __ldcg(p.residual[token] + first_row + row);
    while (true) {
#pragma unroll 1
        for (int t = 0; t < in.n_tokens; ++t) {
            float* sums = layout.sums() + t * (n_rows + 1);
            Values x = Values::load(in.x[t], matrix.n_in, chunk);
            const float squares = in.norm ? x.weigh(norm) : 0;
            Digits digits;
            if (matrix.quantized) digits.convert(x, layout.scratch());
            if (lane_index() == 0) sums[n_rows] += squares;
            cp_async_wait();
            __syncwarp();
            add_products(strip, chunk, layout.weights(), x, digits, books, sums);
        }
        chunk += layout.n_warps;
        if (chunk >= matrix.n_chunks()) break;
        __syncwarp();
        fetch(chunk);
    }
    __syncthreads();

    if (token >= in.n_tokens) return;
    const float2 total = layout.totals(token * (n_rows + 1) + row, token * (n_rows + 1) + n_rows);
    const float factor = in.norm ? rms_factor(total.y, matrix.n_in, in.eps) : 1;
    p.y[token][p.offsets[which] + first_row + row] = residual + factor * total.x;
}

}  // namespace

void project(const Projection& p, void* stream) {
    const int n_chunks = p.matrices[0].n_chunks(), n_tokens = p.input.n_tokens;
    int total_rows = 0;
    for (int i = 0; i < p.n_matrices; ++i) total_rows += p.matrices[i].n_out;
    const int wanted = ceil_div(total_rows, knob("P_PER_SM", 2) * current_gpu().n_sms);
    const int most_warps = wanted <= kTileRows ? knob("P_WARPS", kMaxWarps) : kMaxWarps / 2;

    Plan plan{};
    Layout& layout = plan.layout;
    layout.n_warps = ceil_div(n_chunks, ceil_div(n_chunks, most_warps));
    int n_blocks = 0;
    for (int i = 0; i < Projection::kMaxMatrices; ++i) {
        plan.first_block[i] = n_blocks;
        if (i >= p.n_matrices) continue;
        const Matrix& m = p.matrices[i];
        // A thread finishes each sum.
        const int rows = std::min(
            layout.n_warps * kWarp / n_tokens,
            rows_that_fit(wanted, m.quantized, layout.n_warps * m.pitch, knob("P_KB", 68) * 1024));
        plan.block_rows[i] = rows;
        n_blocks += ceil_div(m.n_out, rows);
        layout.weight_bytes = std::max(layout.weight_bytes, rows * m.pitch);
        layout.n_sums = std::max(layout.n_sums, n_tokens * (rows + 1));
    }
    launch(project_kernel, layout.grid(n_blocks, p.input.books), stream, p, plan);
}

}  // namespace qn::cuda::gemv
