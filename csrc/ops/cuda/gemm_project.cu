// Projections of many tokens. Where the blocks would not fill the GPU they also split the chunks,
// and a second kernel adds up their parts.
#include "ops/cuda/gemm.cuh"

namespace qn::cuda::gemm {
namespace {

struct Plan {
    Plan(const Projection& p, void* workspace);

    int tile_tokens, n_tiles;
    int first_block[Projection::kMaxMatrices + 1];
    int part_chunks, n_parts;
    int width;  // of a row of y
    uint16_t* halves;
    float* scales;
    float* parts;  // [n_parts][tokens][width]
    size_t bytes;
};

int largest_pitch(const Projection& p) {
    int pitch = 0;
    for (const Matrix& m : p.matrices) pitch = std::max(pitch, staged_pitch(m));
    return pitch;
}

Plan::Plan(const Projection& p, void* workspace) : first_block{} {
    const Gpu& gpu = current_gpu();
    const int n_tokens = p.input.n_tokens, n_chunks = p.matrices[0].n_chunks();
    for (int i = 0; i < Projection::kMaxMatrices; ++i) {
        first_block[i + 1] = first_block[i] + ceil_div(p.matrices[i].n_out, kBlockRows);
    }
    const int row_blocks = first_block[Projection::kMaxMatrices];
    const auto n_blocks = [&] { return row_blocks * ceil_div(n_tokens, tile_tokens); };
    tile_tokens = 128;
    while (
        tile_tokens > 32 &&
        (n_tokens <= tile_tokens / 2 || n_blocks() < gpu.n_sms * knob("G_FILL", 50) / 100 ||
         size_t(Layout(tile_tokens, largest_pitch(p), p.input.books).bytes) > gpu.shared_bytes)) {
        tile_tokens /= 2;
    }
    tile_tokens = knob("G_TOKENS", tile_tokens);
    n_tiles = ceil_div(n_tokens, tile_tokens);
    const int room = gpu.n_sms * resident_blocks(tile_tokens) / n_blocks();
    part_chunks = ceil_div(n_chunks, std::clamp(room, 1, knob("G_PARTS", 8)));
    n_parts = ceil_div(n_chunks, part_chunks);
    width = p.offsets[p.n_matrices - 1] + p.matrices[p.n_matrices - 1].n_out;

    Carver carver(workspace);
    halves = carver.take<uint16_t>(size_t(n_tokens) * n_chunks * kChunk);
    scales = carver.take<float>(n_tokens);
    parts = carver.take<float>(n_parts > 1 ? size_t(n_parts) * n_tokens * width : 0);
    bytes = carver.used();
}

template <int kTokens>
struct Job {
    static constexpr int n_passes = 1;
    const Projection& p;
    const Plan& plan;
    int which, first_row, first_token, n_tokens, first_chunk, end_chunk;
    const float* scales;

    __device__ __forceinline__ Strip strip(int, int side) const {
        return Strip(p.matrices[which], 0, first_row + side * kStripRows, kStripRows);
    }

    __device__ __forceinline__ const uint16_t* input(int token) const {
        return plan.halves + int64_t(first_token + token) * (p.matrices[0].n_chunks() * kChunk);
    }

    __device__ __forceinline__ void finish(int, const float (&sums)[kTokens / 8][4]) const {
        const bool whole = plan.n_parts == 1;
        const TokenRows part{plan.parts + int64_t(blockIdx.z) * p.input.n_tokens * plan.width,
                             plan.width};
        const TokenRows y = whole ? p.y : part;
        const bool adds = whole && p.residual.data;
        const int row = first_row + lane_index() / 4, n_rows = p.matrices[which].n_out;
        // The loads of a batch come before its stores, which might alias them for all we can tell.
        constexpr int kBatch = 16;
#pragma unroll
        for (int first = 0; first < kTokens / 2; first += kBatch) {
            float residuals[kBatch] = {};
#pragma unroll
            for (int stores = 0; stores < 2; ++stores) {
#pragma unroll
                for (int i = first; i < first + kBatch; ++i) {
                    const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                    const int r = row + i / 2 % 2 * kStripRows;
                    if (token >= n_tokens || r >= n_rows) continue;
                    if (stores) {
                        y[first_token + token][p.offsets[which] + r] =
                            residuals[i - first] + scales[token] * sums[i / 4][i % 4];
                    } else if (adds) {
                        residuals[i - first] = p.residual[first_token + token][r];
                    }
                }
            }
        }
    }
};

template <int kTokens>
__global__ void __launch_bounds__(kThreads, resident_blocks(kTokens))
    project_kernel(const __grid_constant__ Projection p, const __grid_constant__ Plan plan,
                   const __grid_constant__ Layout layout) {
    const Block<kTokens> block(layout);
    int which = 0;
#pragma unroll
    for (int i = 1; i < Projection::kMaxMatrices; ++i)
        which += int(blockIdx.x) >= plan.first_block[i];
    const int first_token = int(blockIdx.y) * kTokens,
              first_chunk = int(blockIdx.z) * plan.part_chunks;
    float* scales = &at<float>(block.notes());
    const Job<kTokens> job{
        p,
        plan,
        which,
        (int(blockIdx.x) - plan.first_block[which]) * kBlockRows + warp_index() * 2 * kStripRows,
        first_token,
        min(kTokens, p.input.n_tokens - first_token),
        first_chunk,
        min(first_chunk + plan.part_chunks, p.matrices[0].n_chunks()),
        scales};
    start_next_grid();
    block.start(job);
    const Codebooks* books = block.stage(p.input.books);
    wait_for_inputs();
    if (int(threadIdx.x) < job.n_tokens) {
        cp_async<4>(scales + threadIdx.x, plan.scales + first_token + threadIdx.x);
    }
    block.run(job, books);
}

// The gaps between matrices get sums of whatever the workspace held.
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ Projection p, const __grid_constant__ Plan plan) {
    const int token = int(blockIdx.x), row = int(blockIdx.y * kThreads + threadIdx.x);
    start_next_grid();
    wait_for_inputs();
    if (row >= plan.width) return;
    float sum = p.residual.data ? p.residual[token][row] : 0;
#pragma unroll 8
    for (int part = 0; part < plan.n_parts; ++part) {
        sum += plan.parts[(int64_t(part) * p.input.n_tokens + token) * plan.width + row];
    }
    p.y[token][row] = sum;
}

}  // namespace

size_t project_workspace(const Projection& p) { return Plan(p, nullptr).bytes; }

void project(const Projection& p, void* workspace, void* stream) {
    const Plan plan(p, workspace);
    const Layout layout(plan.tile_tokens, largest_pitch(p), p.input.books);
    convert({p.input, p.matrices[0].n_in, plan.halves, plan.scales, nullptr, 0}, stream);
    const dim3 blocks(plan.first_block[Projection::kMaxMatrices], plan.n_tiles, plan.n_parts);
    with_tile_tokens(plan.tile_tokens, [&](auto tokens) {
        launch(project_kernel<tokens()>, {blocks, kThreads, size_t(layout.bytes)}, stream, p, plan,
               layout);
    });
    if (plan.n_parts == 1) return;
    const dim3 sums(p.input.n_tokens, ceil_div(plan.width, kThreads));
    launch(add_parts_kernel, {sums, kThreads}, stream, p, plan);
}

}  // namespace qn::cuda::gemm
