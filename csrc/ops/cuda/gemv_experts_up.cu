// The experts' first phase for a few tokens. A block takes some gate and up rows of one slot.
#include "ops/cuda/choice.cuh"
#include "ops/cuda/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 8;

struct Plan {
    Layout layout;
    int block_rows;
};

__global__ void __launch_bounds__(kMaxWarps* kWarp, 4)
    experts_up_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Plan plan,
                      float* hidden) {
    const Layout& layout = plan.layout;
    const ProductInput& in = m.input;
    const int slot = int(blockIdx.y), token = int(blockIdx.z), kind = slot == m.n_used;
    const int first_row = int(blockIdx.x) * plan.block_rows, n_in = m.gate[0].n_in;
    if (first_row >= m.gate[kind].n_out) return;

    int chunk = warp_index(), expert = 0;
    Values norm = Values::load(in.norm, n_in, chunk);
    const Codebooks* books = layout.prepare(in.books);
    if (kind == Mixture::kRouted) {
        // A slot ranks only as far as it needs, so the first ones keep memory busy meanwhile.
        float* chosen = layout.sums(0) + layout.n_sums - 1;
        wait_for_inputs();
        if (warp_index() == 0) {
            const Choice choice = rank_experts(m, token, slot + 1);
            if (lane_index() == slot) at<int>(chosen) = choice.expert;
        }
        __syncthreads();
        expert = at<int>(chosen);
    }

    const auto strip = [&](int side) {
        return Strip(side ? m.up[kind] : m.gate[kind], expert, first_row, plan.block_rows);
    };
    const auto buffer = [&](int side) { return layout.weights() + side * layout.weight_bytes / 2; };
    const auto fetch = [&] {
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
            strip(side).stage(chunk, buffer(side));
            cp_async_commit();
        }
    };
    fetch();
    wait_for_inputs();
    // Only now: the second phase reads the logits before its own wait.
    start_next_grid();

    // The sums: gate rows, up rows, the sum of squares.
    float* sums = layout.sums();
    while (true) {
        Values x = Values::load(in.x[token], n_in, chunk);
        const float squares = x.weigh(norm);
        Digits digits;
        digits.convert(x, layout.scratch());
        if (lane_index() == 0) sums[2 * plan.block_rows] += squares;
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
            side == 0 ? cp_async_wait<1>() : cp_async_wait<0>();
            __syncwarp();
            add_products(strip(side), chunk, buffer(side), x, digits, books,
                         sums + side * plan.block_rows);
        }
        chunk += layout.n_warps;
        if (chunk * kChunk >= n_in) break;
        __syncwarp();
        fetch();
        norm = Values::load(in.norm, n_in, chunk);
    }
    __syncthreads();

    const int row = int(threadIdx.x);
    if (row >= strip(0).n_rows) return;
    const float2 total = layout.totals(row, plan.block_rows + row);
    const float squares = layout.totals(2 * plan.block_rows, 0).x;
    const float factor = rms_factor(squares, n_in, in.eps);
    hidden[token * hidden_width(m) + slot * m.gate[Mixture::kRouted].n_out + first_row + row] =
        silu(factor * total.x) * factor * total.y;
}

}  // namespace

void experts_up(const Mixture& m, float* hidden, void* stream) {
    const int n_chunks = m.gate[0].n_chunks();
    const int n_warps = ceil_div(n_chunks, ceil_div(n_chunks, kMaxWarps));
    const int pitch = std::max({m.gate[0].pitch, m.up[0].pitch, m.gate[1].pitch, m.up[1].pitch});
    const int rows =
        std::min(n_warps * kWarp, rows_that_fit(knob("U_ROWS", kTileRows), m.gate[0].quantized,
                                                2 * n_warps * pitch, knob("U_KB", 112) * 1024));
    const Plan plan{{n_warps, 2 * rows * pitch, 2 * rows + 2}, rows};
    const int width = std::max(m.gate[0].n_out, m.gate[1].n_out);
    const dim3 blocks(ceil_div(width, rows), m.n_slots(), m.input.n_tokens);
    launch(experts_up_kernel, plan.layout.grid(blocks, m.input.books), stream, m, plan, hidden);
}

}  // namespace qn::cuda::gemv
