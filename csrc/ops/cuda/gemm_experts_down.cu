// The experts' down products for many tokens. Their rows are short, so a block makes several passes
// over new ones to keep its pipeline full.
#include "ops/cuda/gemm_experts.cuh"

namespace qn::cuda::gemm {
namespace {

template <int kTokens>
struct Job {
    static constexpr int first_chunk = 0;
    const Mixture& m;
    const Dispatch& d;
    int kind, expert, n_tokens, end_chunk, n_passes, first_row;
    const int* pairs;

    __device__ __forceinline__ Strip strip(int pass, int side) const {
        return Strip(m.down[kind], expert, first_row + pass * kBlockRows + side * kStripRows,
                     kStripRows);
    }

    __device__ __forceinline__ const uint16_t* input(int token) const {
        return d.hidden + int64_t(pairs[token]) * d.hidden_stride;
    }

    __device__ __forceinline__ void finish(int pass, const float (&sums)[kTokens / 8][4]) const {
        const int row = first_row + pass * kBlockRows;
        if (row >= d.output_stride) return;
        uint16_t* outputs = d.outputs + row + lane_index() / 4 * 2;
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) {
            const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
            if (token >= n_tokens) break;
            at<uint32_t>(outputs + int64_t(pairs[token]) * d.output_stride) =
                pack_f16(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
        }
    }
};

template <int kTokens>
__global__ void __launch_bounds__(kThreads, resident_blocks(kTokens))
    experts_down_kernel(const __grid_constant__ Mixture m, const __grid_constant__ Dispatch d,
                        const __grid_constant__ Layout layout, int n_passes) {
    const Block<kTokens> block(layout);
    start_next_grid();
    wait_for_inputs();
    const ExpertTile tile(m, d);
    if (tile.n_tokens == 0) return;
    const int first_row = int(blockIdx.x) * n_passes * kBlockRows;
    const Job<kTokens> job{m,
                           d,
                           tile.kind,
                           tile.expert,
                           tile.n_tokens,
                           m.down[tile.kind].n_chunks(),
                           min(n_passes, ceil_div(d.output_stride - first_row, kBlockRows)),
                           first_row + warp_index() * 2 * kStripRows,
                           block.notes()};
    block.start(job);
    if (int(threadIdx.x) < tile.n_tokens) block.notes()[threadIdx.x] = tile.pair;
    const Codebooks* books = block.stage(m.input.books);
    __syncthreads();
    block.run(job, books);
}

}  // namespace

void experts_down(const Mixture& m, const Dispatch& d, void* stream) {
    const Layout layout(d.tile_tokens, down_pitch(m), m.input.books);
    const int n_passes = ceil_div(knob("E_CHUNKS", 8), m.down[0].n_chunks());
    const dim3 blocks(ceil_div(d.output_stride, n_passes * kBlockRows), d.max_tiles);
    with_tile_tokens(d.tile_tokens, [&](auto tokens) {
        launch(experts_down_kernel<tokens()>, {blocks, kThreads, size_t(layout.bytes)}, stream, m,
               d, layout, n_passes);
    });
}

}  // namespace qn::cuda::gemm
