// Projections of long prompts on Hopper, where decoding weights for only 128 tokens at a time would
// leave the tensor cores idle.
//
// A block stays on its multiprocessor and works through a run of tiles, two at a time where they
// share their rows. The copy engine brings the tokens, so the two warpgroups meet at no barrier:
// they fall into turns, one decoding while the other multiplies.
#include "ops/cuda/products/matrix/block.cuh"
#include "ops/cuda/tile_ring.cuh"

namespace qn::cuda::gemm {
namespace {

constexpr int kTile = kLongTile;

// One or two tiles of the same rows and chunks. Tiles are numbered by tokens, then rows, then
// parts.
struct Pass {
    int n_tiles;  // zero after the block's last
    int first_token, matrix, first_row, part, first_chunk, end_chunk;

    __device__ Pass(const Projection& p, const Partition& s, int tile, int end) {
        const int per_rows = ceil_div(p.input.n_tokens, kTile), n_row_blocks = s.row_blocks.size();
        const int row_block = tile / per_rows % n_row_blocks;
        n_tiles = min(min(2, end - tile), per_rows - tile % per_rows);
        first_token = tile % per_rows * kTile;
        matrix = s.row_blocks.matrix_of(row_block);
        first_row = (row_block - s.row_blocks.first(matrix)) * kBlockRows;
        part = tile / per_rows / n_row_blocks;
        first_chunk = part * s.part_chunks;
        end_chunk = min(first_chunk + s.part_chunks, p.matrices[0].n_chunks());
    }
};

// Brings a warp's 16 rows through its own shared memory into operand registers. Quantised rows come
// a chunk ahead, into one of two buffers. Floats come a step ahead, as one piece for each lane and
// row.
class WeightFeed {
public:
    static constexpr int kBuffer = kWarpRows * format::Q8_0::kPitch;
    static constexpr int kBytes = std::max(2 * kBuffer, 2 * kWarp * (32 * 4 + 16));

    __device__ WeightFeed(uint8_t* room, const Codebooks* books) : room_(room), books_(books) {}

    __device__ void start(const Matrix& matrix, const Pass& pass) {
        const int row = pass.first_row + warp_index() * kWarpRows + lane_index() / 4 * 2;
        upper_ = matrix.row(row) + pass.first_chunk * matrix.chunk_bytes;
        to_lower_ = matrix.row_bytes, n_rows_ = matrix.n_out - row, scale_ = matrix.scale;
        n_left_ = matrix.n_in - pass.first_chunk * kChunk;
        with_format(matrix.type, [&](auto format) { fetch<decltype(format)>(0, 0); });
    }

    template <class F>
    __device__ void next(int half, bool is_last_chunk, Weights& a) {
        const int lane = lane_index();
        if constexpr (F::kQuantized) {
            const uint8_t* const staged = room_ + buffer_ + lane / 4 * F::kPitch;
            if (half == 0) {
                cp_async_wait(), __syncwarp();
                if (!is_last_chunk) fetch<F>(1, 0);
            }
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const int skew = int(uintptr_t(upper_ + r * to_lower_)) & (16 - F::kAlignment);
                decode<F>(staged + 8 * r * F::kPitch + skew, own_quarter<F>(lane, n_left_), half,
                          books_, scale_, r, a);
            }
        } else {
            cp_async_wait(), __syncwarp();
#pragma unroll
            for (int r = 0; r < 2; ++r) decode<F>(piece<F>(r, lane), 0, 0, books_, scale_, r, a);
            __syncwarp();
            if (half == 0 || !is_last_chunk) fetch<F>(half, 1 - half);
        }
        if (half == 1) upper_ += F::kChunkBytes, n_left_ -= kChunk, buffer_ = kBuffer - buffer_;
    }

private:
    template <class F>
    __device__ uint8_t* piece(int r, int lane) const {
        return room_ + (r * kWarp + lane) * (32 * F::kBytes + 16);
    }

    // `ahead` counts chunks from the current one.
    template <class F>
    __device__ void fetch(int ahead, int half) const {
        const int lane = lane_index();
        const uint8_t* const chunk = upper_ + ahead * F::kChunkBytes;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            if (r >= n_rows_) break;  // garbage stays in its own row
            const uint8_t* const row = chunk + r * to_lower_;
            if constexpr (F::kQuantized) {
                uint8_t* const buffer = room_ + (ahead ? kBuffer - buffer_ : buffer_);
                stage_chunk<F::kSpan>(buffer + (lane / 4 + 8 * r) * F::kPitch, row, lane % 4 * 16,
                                      F::kSpan);
            } else {
#pragma unroll
                for (int quarter = 0; quarter < 4; ++quarter) {
                    const bool exists = ahead * kChunk + quarter * kQuarter < n_left_;
                    const uint8_t* const from =
                        row + ((exists ? quarter * kQuarter : 0) + 32 * half) * F::kBytes;
#pragma unroll
                    for (int i = 0; i < 32 * F::kBytes; i += 64) {
                        const int own = i + lane % 4 * 16;
                        if (own < 32 * F::kBytes)
                            cp_async(piece<F>(r, lane / 4 * 4 + quarter) + own, from + own);
                    }
                }
            }
        }
        cp_async_commit();
    }

    uint8_t* room_;
    const Codebooks* books_;
    float scale_ = 1;
    const uint8_t* upper_;  // the current chunk of this lane's first row
    int to_lower_, n_rows_, n_left_, buffer_ = 0;
};

struct Shared {
    TileRing<kTile, kStep, 4> inputs;
    alignas(16) uint8_t weights[kWarps][WeightFeed::kBytes];
    int scales[kWarps][2 * kTile];
    Codebooks books;
};

__device__ __forceinline__ void start_product(Sums<kTile>& sums, const Weights& a,
                                              const Inputs<kTile>& b) {
    const uint64_t tile = b.descriptor();
    wgmma_begin();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
        wgmma_across<kTile>(sums, a[slice], tile + b.offset(0, 16 * slice));
    wgmma_commit();
}

__device__ __forceinline__ void multiply(Shared& shared, const Projection& p, const Partition& s,
                                         int tile, int end) {
    WeightFeed feed(shared.weights[warp_index()], &shared.books);
    int* const scales = shared.scales[warp_index()];
    Pass pass(p, s, tile, end);
    feed.start(p.matrices[pass.matrix], pass);
    wait_for_inputs();

    for (unsigned slot = 0; pass.n_tiles > 0;) {
        const int n_tokens = min(pass.n_tiles * kTile, p.input.n_tokens - pass.first_token);
        for (int i = lane_index(); i < n_tokens; i += kWarp)
            cp_async<4>(scales + i, s.scales + pass.first_token + i);
        cp_async_commit();
        Sums<kTile> first = {}, second = {};
#pragma unroll 1
        for (int step = 2 * pass.first_chunk; step < 2 * pass.end_chunk; ++step) {
            Weights a;
            with_format(p.matrices[pass.matrix].type, [&](auto format) {
                feed.next<decltype(format)>(step & 1, step / 2 + 1 == pass.end_chunk, a);
            });
            settle(a);
            if (pass.n_tiles == 2) {
                start_product(first, a, shared.inputs.acquire(slot));
                start_product(second, a, shared.inputs.acquire(slot + 1));
                wgmma_wait<1>(first);
                shared.inputs.release(slot++);
                wgmma_wait<0>(second);
            } else {
                start_product(first, a, shared.inputs.acquire(slot));
                wgmma_wait<0>(first);
            }
            shared.inputs.release(slot++);
        }

        // The next weights travel while the results are stored.
        dense::Place place{pass.matrix, pass.first_row, pass.first_token, pass.part};
        pass = Pass(p, s, tile += pass.n_tiles, end);
        __syncwarp();
        if (pass.n_tiles > 0) feed.start(p.matrices[pass.matrix], pass);
        dense::finish<kTile>(p, s, place, n_tokens, scales, first);
        place.first_token += kTile;
        if (n_tokens > kTile)
            dense::finish<kTile>(p, s, place, n_tokens - kTile, scales + kTile, second);
        __syncwarp();
    }
}

__device__ __forceinline__ void fetch_inputs(Shared& shared, const Projection& p,
                                             const Partition& s, const TileMap& map, int tile,
                                             int end) {
    wait_for_inputs();
    for (unsigned slot = 0; tile < end;) {
        const Pass pass(p, s, tile, end);
#pragma unroll 1
        for (int step = 2 * pass.first_chunk; step < 2 * pass.end_chunk; ++step) {
#pragma unroll 1
            for (int i = 0; i < pass.n_tiles; ++i)
                shared.inputs.fill(slot++, map, pass.first_token + i * kTile, step * kStep);
        }
        tile += pass.n_tiles;
    }
}

__global__ void __launch_bounds__(kThreads + kWarpgroup, 1)
    long_product_kernel(const __grid_constant__ Projection p, const __grid_constant__ Partition s,
                        const __grid_constant__ TileMap inputs, int n_tiles, int block_tiles) {
    Shared& shared = *dynamic_shared<Shared>();
    const int first = blockIdx.x * block_tiles, end = min(first + block_tiles, n_tiles);
    start_next_grid();
    if (threadIdx.x == 0) shared.inputs.init(kWarps);
    copy_codebooks(p.input.books, &at<uint8_t>(&shared.books));
    __syncthreads();
    if (warp_index() < kWarps) {
        claim_registers<232>();
        multiply(shared, p, s, first, end);
    } else {
        yield_registers<40>();
        if (threadIdx.x == kThreads) fetch_inputs(shared, p, s, inputs, first, end);
    }
}

}  // namespace

void launch_long_hopper(const Projection& p, const Partition& s, void* stream) {
    const int n_tiles = ceil_div(p.input.n_tokens, kTile) * s.row_blocks.size() * s.n_parts;
    const int block_tiles = ceil_div(n_tiles, current_gpu().n_sms);
    const TileMap inputs = map_tiles(s.inputs, p.input.n_tokens,
                                     p.matrices[0].n_chunks() * kChunk * sizeof(*s.inputs), kTile);
    launch(long_product_kernel,
           {unsigned(ceil_div(n_tiles, block_tiles)), kThreads + kWarpgroup, sizeof(Shared)},
           stream, p, s, inputs, n_tiles, block_tiles);
}

}  // namespace qn::cuda::gemm
