// Gate, up and SwiGLU for many tokens. A warp's strips are the same rows of gate and of up, so each
// lane has both factors; and they are the rows that are adjacent in the next product's input order.
#include "ops/cuda/gemm_experts.cuh"

namespace qn::cuda::gemm {
namespace {

constexpr int kPassPositions = kWarps * kStripRows;

template <int kTokens>
struct Job {
    static constexpr int first_chunk = 0, n_passes = 1;
    const Mixture& m;
    const Dispatch& d;
    int kind, expert, n_tokens, end_chunk, position;
    const int* notes;  // token << 5 | slot

    __device__ __forceinline__ Strip strip(int, int side) const {
        return Strip(side ? m.up[kind] : m.gate[kind], expert, input_at(position), kStripRows,
                     kQuarter);
    }

    __device__ __forceinline__ const uint16_t* input(int token) const {
        return d.inputs + int64_t(notes[token] >> 5) * (end_chunk * kChunk);
    }

    __device__ __forceinline__ void finish(int, const float (&sums)[kTokens / 8][4]) const {
        const int lane = lane_index();
        const bool padding = lane / 4 >= strip(0, 0).n_rows;
#pragma unroll
        for (int i = 0; i < kTokens / 8; ++i) {
            if (8 * i >= n_tokens) break;
            const uint32_t tokens = pack_f16(Dispatch::kShrink * silu(sums[i][0]) * sums[i][2],
                                             Dispatch::kShrink * silu(sums[i][1]) * sums[i][3]);
            const uint32_t rows = movmatrix(padding ? 0 : tokens);
            const int token = 8 * i + lane / 4;
            if (token >= n_tokens) continue;
            const int pair = (notes[token] >> 5) * m.n_slots() + (notes[token] & 31);
            at<uint32_t>(d.hidden + int64_t(pair) * d.hidden_stride + position + lane % 4 * 2) =
                rows;
        }
    }
};

template <int kTokens>
__global__ void __launch_bounds__(kThreads, resident_blocks(kTokens))
    experts_up_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Dispatch d,
                      const __grid_constant__ Layout layout) {
    const Block<kTokens> block(layout);
    start_next_grid();
    wait_for_inputs();
    const ExpertTile tile(m, d);
    const int first = int(blockIdx.x) * kPassPositions;
    if (tile.n_tokens == 0 || first >= m.down[tile.kind].n_chunks() * kChunk) return;
    const Job<kTokens> job{m,
                           d,
                           tile.kind,
                           tile.expert,
                           tile.n_tokens,
                           m.gate[0].n_chunks(),
                           first + warp_index() * kStripRows,
                           block.notes()};
    block.start(job);
    if (int(threadIdx.x) < tile.n_tokens) {
        block.notes()[threadIdx.x] = tile.pair / m.n_slots() << 5 | tile.pair % m.n_slots();
    }
    const Codebooks* books = block.stage(m.input.books);
    __syncthreads();
    block.run(job, books);
}

}  // namespace

void experts_up(const Mixture& m, const Dispatch& d, void* stream) {
    const Layout layout(d.tile_tokens, up_pitch(m), m.input.books);
    const dim3 blocks(d.hidden_stride / kPassPositions, d.max_tiles);
    with_tile_tokens(d.tile_tokens, [&](auto tokens) {
        launch(experts_up_kernel<tokens()>, {blocks, kThreads, size_t(layout.bytes)}, stream, m, d,
               layout);
    });
}

}  // namespace qn::cuda::gemm
