// Projections of up to 16 tokens, which are bound by latency as one token's are.
//
// So here too the warps split the chunks, not the rows: a block has whole sums, and no further
// kernel adds parts. A warp fetches its own weights before the wait and its own inputs after it,
// straight into operand registers, where they serve all the block's tiles.
#include "ops/cuda/products/halves.cuh"
#include "ops/cuda/products/slab/slab.h"

namespace qn::cuda::slab {
namespace {

constexpr int kGroups = kTokens / 8;
static_assert(kWarps * kWarp == kTokens * kRows, "a thread finishes one result of a tile");

using Sums = float[kGroups][4];

// One chunk of a tile's tokens.
class Inputs {
public:
    // `chunk` is that of the first token. Those from n_tokens on are zeros.
    __device__ __forceinline__ void load(const uint16_t* chunk, int stride, int n_tokens) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            const int token = 8 * group + lane_index() / 4;
            const uint4* mine = &at<uint4>(chunk + token * stride) + lane_index() % 4;
#pragma unroll
            for (int i = 0; i < kSlices; ++i)
                runs_[group][i] = token < n_tokens ? mine[4 * i] : uint4{};
        }
    }

    __device__ __forceinline__ void multiply(const Weights& a, int half, Sums& sums) const {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                const uint4& run = runs_[group][(half * kSlices + slice) / 2];
                mma_f16(sums[group], a[slice], slice % 2 ? run.z : run.x,
                        slice % 2 ? run.w : run.y);
            }
        }
    }

private:
    uint4 runs_[kGroups][kSlices];
};

// The weights that a warp multiplies, one chunk of a tile after another, through a ring of buffers.
template <class F>
class WeightRing {
public:
    __device__ __forceinline__ WeightRing(const Matrix& m, const Plan& plan, int n_buffers,
                                          int first_row, int end_row)
        : matrix_(m),
          n_warps_(plan.n_warps),
          n_buffers_(n_buffers),
          room_(plan.weights + (warp_index() * n_buffers * kRows + lane_index() / 4) * F::kPitch),
          end_row_(end_row),
          row_(first_row),
          chunk_(warp_index()) {
#pragma unroll 1
        for (int i = 0; i < n_buffers; ++i) refill();
    }

    // Waits for the oldest buffer, which must be that of this row and chunk.
    __device__ __forceinline__ void multiply(int row, int chunk, const Inputs& inputs,
                                             const Codebooks* books, Sums& sums) {
        static_assert(kMaxBuffers == 3);
        n_buffers_ == 3   ? cp_async_wait<2>()
        : n_buffers_ == 2 ? cp_async_wait<1>()
                          : cp_async_wait<0>();
        __syncwarp();
        const int quarter = own_quarter<F>(lane_index(), matrix_.n_in - chunk * kChunk);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Weights a;
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const int skew = int(uintptr_t(source(row, chunk, r))) & (16 - F::kAlignment);
                decode<F>(staged(r) + skew, quarter, half, books, r, a);
            }
            inputs.multiply(a, half, sums);
        }
        __syncwarp();
        refill();
    }

private:
    __device__ __forceinline__ const uint8_t* source(int row, int chunk, int r) const {
        return matrix_.row(0, row + 8 * r + lane_index() / 4) + chunk * F::kChunkBytes;
    }

    __device__ __forceinline__ uint8_t* staged(int r) const {
        return dynamic_shared<uint8_t>() + (room_ + (kRows * buffer_ + 8 * r) * F::kPitch);
    }

    __device__ __forceinline__ void refill() {
        // A whole chunk of floats could reach further past the matrix than is readable.
        const int span =
            F::kQuantized ? F::kSpan : min(F::kSpan, matrix_.row_bytes - chunk_ * F::kChunkBytes);
        if (row_ < end_row_) {
#pragma unroll
            for (int r = 0; r < 2; ++r)
                stage_chunk<F::kSpan>(staged(r), source(row_, chunk_, r), lane_index() % 4 * 16,
                                      span);
        }
        cp_async_commit();
        if ((chunk_ += n_warps_) >= matrix_.n_chunks()) chunk_ = warp_index(), row_ += kRows;
        if (++buffer_ == n_buffers_) buffer_ = 0;
    }

    const Matrix& matrix_;
    const int n_warps_, n_buffers_, room_, end_row_;
    int row_, chunk_;  // the next to fetch
    int buffer_ = 0;
};

// Gives thread (token, row) the total of the warps' sums, added in a fixed order.
__device__ __forceinline__ float add_up(const Sums& sums) {
    auto& all = *dynamic_shared<WarpSums>();
    const int lane = lane_index();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i)
        all[warp_index()][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] =
            sums[i / 4][i % 4];
    __syncthreads();
    float total = 0;
#pragma unroll
    for (const auto& theirs : all) total += theirs[threadIdx.x / kRows][threadIdx.x % kRows];
    return total;
}

__global__ void __launch_bounds__(kWarps* kWarp, 2)
    project_kernel(const __grid_constant__ Projection p, const __grid_constant__ Plan plan) {
    start_next_grid();
    const int which = plan.blocks.matrix_of(int(blockIdx.x));
    const Matrix& m = p.matrices[which];
    const Plan::Share& share = plan.shares[which];
    const int first_row = (int(blockIdx.x) - plan.blocks.first(which)) * share.block_tiles * kRows;
    const int end_row = min(first_row + share.block_tiles * kRows, m.n_out);
    const int stride = m.n_chunks() * kChunk;
    uint8_t* const books = dynamic_shared<uint8_t>() + sizeof(WarpSums);
    if (p.input.books) copy_codebooks(p.input.books, books), __syncthreads();

    const int token = int(threadIdx.x) / kRows;
    const bool multiplies = warp_index() < plan.n_warps;

    with_format(m.type, [&](auto format) {
        WeightRing<decltype(format)> weights(m, plan, share.n_buffers, first_row,
                                             multiplies ? end_row : 0);
        wait_for_inputs();
        const float scale = token < p.input.n_tokens ? plan.scales[token] : 0;
        Inputs inputs;
#pragma unroll 1
        for (int tile_row = first_row; tile_row < end_row; tile_row += kRows) {
            const int row = tile_row + int(threadIdx.x) % kRows;
            const bool finishes = token < p.input.n_tokens && row < end_row;
            const float residual = finishes && p.residual.data ? p.residual[token][row] : 0;
            Sums sums = {};
#pragma unroll 1
            for (int chunk = warp_index(); multiplies && chunk < m.n_chunks();
                 chunk += plan.n_warps) {
                if (tile_row == first_row || m.n_chunks() > plan.n_warps) {
                    inputs.load(plan.inputs + chunk * kChunk, stride, p.input.n_tokens);
                }
                weights.multiply(tile_row, chunk, inputs, &at<Codebooks>(books), sums);
            }
            const float total = add_up(sums);
            if (finishes) p.y[token][p.offsets[which] + row] = residual + scale * total;
        }
    });
}

}  // namespace

void project(const Projection& p, const Plan& plan, void* stream) {
    convert<kGlobalRun>({p.input, p.matrices[0].n_in, plan.inputs, plan.scales, nullptr, 0},
                        stream);
    launch(project_kernel,
           {unsigned(plan.blocks.size()), kWarps * kWarp, size_t(plan.shared_bytes)}, stream, p,
           plan);
}

}  // namespace qn::cuda::slab
