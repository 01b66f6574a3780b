// The experts' second phase for a few tokens. A block takes some rows of all of a token's experts,
// as though their down matrices stood side by side, and its warps share out the chunks.
#include "ops/cuda/choice.cuh"
#include "ops/cuda/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 16;

struct Plan {
    Layout layout;
    int block_rows;
    int n_pieces;  // the chunks of all slots
};

__global__ void __launch_bounds__(kMaxWarps* kWarp, 2)
    experts_down_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Plan plan,
                        const float* hidden) {
    const Layout& layout = plan.layout;
    const int token = int(blockIdx.y), first_row = int(blockIdx.x) * plan.block_rows;
    const int routed_chunks = m.down[Mixture::kRouted].n_chunks();

    // The first phase let this grid start only once the logits were complete, so the choice and
    // the weights' journey overlap with that phase.
    const Codebooks* books = layout.prepare(m.input.books);
    Choice* slots =
        &at<Choice>(layout.weights(layout.n_warps) + (m.input.books ? sizeof(Codebooks) : 0));
    if (warp_index() == 0) slots[lane_index()] = fill_slots(m, token);
    __syncthreads();

    // A warp's pieces take turns in its two buffers.
    struct Piece {
        int slot, chunk, kind;
    };
    const auto locate = [&](int piece) {
        const int slot = min(piece / routed_chunks, m.n_used);
        return Piece{slot, piece - slot * routed_chunks, slot == m.n_used};
    };
    const auto strip = [&](const Piece& p) {
        return Strip(m.down[p.kind], slots[p.slot].expert, first_row, plan.block_rows);
    };
    const auto buffer = [&](int turn) { return layout.weights() + turn * layout.weight_bytes / 2; };
    const auto fetch = [&](int piece, int turn) {
        if (piece < plan.n_pieces) strip(locate(piece)).stage(locate(piece).chunk, buffer(turn));
        cp_async_commit();
    };
    const auto load = [&](int piece) {
        const Piece p = locate(piece);
        const float* h = hidden + token * hidden_width(m) + p.slot * m.down[Mixture::kRouted].n_in;
        return Values::load(h, m.down[p.kind].n_in, p.chunk);
    };
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) fetch(warp_index() + turn * layout.n_warps, turn);
    start_next_grid();
    const int row = first_row + int(threadIdx.x);
    const bool finishes = int(threadIdx.x) < plan.block_rows && row < m.down[0].n_out;
    wait_for_inputs();

    const float residual = finishes ? __ldcg(m.residual[token] + row) : 0;
    Values next = load(warp_index());
#pragma unroll 1
    for (int piece = warp_index(), turn = 0; piece < plan.n_pieces; turn ^= 1) {
        const Piece p = locate(piece);
        Values x = next;
        piece += layout.n_warps;
        next = load(piece);
#pragma unroll
        for (float& v : x.v) v *= slots[p.slot].value;
        Digits digits;
        digits.convert(x, layout.scratch());
        cp_async_wait<1>();
        __syncwarp();
        add_products(strip(p), p.chunk, buffer(turn), x, digits, books, layout.sums());
        __syncwarp();
        fetch(piece + layout.n_warps, turn);
    }
    __syncthreads();
    if (finishes) m.y[token][row] = residual + layout.totals(int(threadIdx.x), 0).x;
}

}  // namespace

void experts_down(const Mixture& m, const float* hidden, void* stream) {
    const int n_pieces = m.n_used * m.down[0].n_chunks() + m.down[1].n_chunks();
    const int pitch = std::max(m.down[0].pitch, m.down[1].pitch);
    const int wanted = m.down[0].quantized ? knob("D_ROWS", kTileRows) : 4;
    const int room = int(current_gpu().shared_bytes) * 4 / 5;
    const int most_warps = std::clamp(room / (2 * wanted * pitch), 1, knob("D_WARPS", kMaxWarps));
    const int n_warps = ceil_div(n_pieces, std::max(2, ceil_div(n_pieces, most_warps)));
    const Plan plan{{n_warps, 2 * wanted * pitch, wanted}, wanted, n_pieces};
    Grid grid =
        plan.layout.grid(dim3(ceil_div(m.down[0].n_out, wanted), m.input.n_tokens), m.input.books);
    grid.shared_bytes += kWarp * sizeof(Choice);
    launch(experts_down_kernel, grid, stream, m, plan, hidden);
}

}  // namespace qn::cuda::gemv
