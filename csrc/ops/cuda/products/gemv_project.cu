// Projections of a few tokens. A block takes its share of every matrix, so that all have the same
// mix of formats.
#include "ops/cuda/products/gemv.cuh"

namespace qn::cuda::gemv {
namespace {

// Each block takes an equal part.
__device__ __forceinline__ void look_ahead(const Lookahead::Range& range) {
    if (range.bytes == 0) return;
    const uint32_t part = range.bytes / gridDim.x / 16 * 16, first = blockIdx.x * part;
    if constexpr (kHasCopyEngine) {
        if (part > 0) prefetch_bytes(range.data + first, part);
    }
}

// Describes this block's i-th tile.
__device__ __forceinline__ void find_tile(const Block& block, const Projection& p,
                                          const ProjectPlan& plan, int i) {
    int offset = 0, rest = i;
#pragma unroll 1
    for (int j = 0; j < p.n_matrices; ++j) {
        const ProjectPlan::Share& s = plan.shares[j];
        const Matrix& m = p.matrices[j];
        const int turn = int(blockIdx.x) - s.first_block;
        const int first = (turn < 0 ? turn + plan.n_blocks : turn) * s.tiles * s.tile_rows;
        const int rows = max(min(s.tiles * s.tile_rows, m.n_out - first), 0);
        const int count = m.quantized ? ceil_div(rows, kTileRows) : ceil_div(rows, kFloatTileRows);
        if (rest < count) {
            const int row = first + rest * s.tile_rows;
            return block.describe(i, m, s.pitch, offset + rest * s.tile_rows * s.pitch, 0, row,
                                  s.tile_rows, p.offsets[j] + row);
        }
        rest -= count, offset += count * s.tile_rows * s.pitch;
    }
    block.describe(i, p.matrices[0], 0, 0, 0, 0, 0, 0);
}

__global__ void __launch_bounds__(kMaxTeamWarps* kWarp, 2)
    project_kernel(const __grid_constant__ Projection p, const __grid_constant__ ProjectPlan plan) {
    start_next_grid();
    const ProductInput& in = p.input;
    const Layout& layout = plan.layout;
    const Block block(layout);
    if (int(threadIdx.x) < layout.n_tiles()) find_tile(block, p, plan, int(threadIdx.x));
    block.prepare(in.books);
    __syncthreads();

    // Half a warp finishes a tile. Residuals wait in shared memory, as registers are too few.
    const auto for_own_rows = [&](auto visit) {
        const int row = int(threadIdx.x % kTileRows);
#pragma unroll 1
        for (int i = int(threadIdx.x / kTileRows); i < layout.n_tiles();
             i += 2 * layout.n_warps()) {
            if (row >= block.tile(i).n_rows) continue;
            const int output = block.tile(i).output + row;
#pragma unroll 1
            for (int token = 0; token < in.n_tokens; ++token) visit(token, i, row, output);
        }
    };
    block.multiply({in.x.data, in.x.stride, in.n_tokens, in.norm}, [&] {
        wait_for_inputs();
        if (p.residual.data) {
            for_own_rows([&](int token, int i, int row, int output) {
                cp_async<4>(block.residual(token, i, row), p.residual[token] + output);
            });
            cp_async_commit();
        }
    });

    cp_async_wait();
    for_own_rows([&](int token, int i, int row, int output) {
        const int k = i >> (layout.n_teams - 1), team = i & (layout.n_teams - 1);
        const float2 total = block.totals(token, k, team, row);
        const float factor = in.norm ? rms_factor(total.y, p.matrices[0].n_in, in.eps) : 1;
        p.y[token][output] =
            (p.residual.data ? *block.residual(token, i, row) : 0) + factor * total.x;
    });
    if (block.warp() == layout.n_warps() - 1 && lane_index() < Lookahead::kMaxRanges) {
        look_ahead(p.ahead.ranges[lane_index()]);
    }
}

}  // namespace

void project(const Projection& p, void* stream) {
    const ProjectPlan plan(p);
    launch(project_kernel,
           {unsigned(plan.n_blocks), plan.layout.n_warps() * kWarp, plan.shared_bytes}, stream, p,
           plan);
}

}  // namespace qn::cuda::gemv
