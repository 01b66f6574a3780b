// Projections of prompts without warpgroup products.
//
// A warp takes 32 rows by 128 tokens. That fills its registers, but each load of inputs from shared
// memory then feeds four products, and each decoded weight 128 tokens. A step, half a chunk, has
// three turns: the warp decodes, multiplies by the first 64 tokens, and multiplies by the others.
// The block's second crew of four warps runs a turn behind the first, so the tensor cores work
// while either decodes. That is also when a crew refills one of the two stages of tokens, which is
// idle just then.
#include "ops/cuda/products/matrix/block.cuh"
#include "ops/cuda/products/matrix/half_sums.cuh"

namespace qn::cuda::gemm {
namespace {

constexpr int kTiles = kLongWarpRows / kWarpRows, kStageTokens = kLongTile / 2;
constexpr int kBand = 8;  // tiles of tokens whose blocks run together, and share rows through L2
constexpr int kCrew = kThreads / 2;

__device__ __forceinline__ int crew() { return int(threadIdx.x) / kCrew; }

// Not __syncthreads(): the crews meet from different places in the code.
__device__ __forceinline__ void end_turn() { sync_group(1, kThreads); }

// The codebooks and the weights follow it.
struct Shared {
    Inputs<kStageTokens> stages[2];
    int scales[kLongTile];
};
static_assert(sizeof(Shared) == kLongInputBytes);

// A warp's rows. A chunk waits in shared memory until both its halves are decoded. Floats of
// 16 bits come half a chunk at a time, and others straight from global memory.
class WeightFeed {
public:
    __device__ __forceinline__ WeightFeed(const Matrix& m, const Partition& s,
                                          const dense::Place& place, int room, int first_chunk)
        : matrix_(m),
          room_(room + (m.quantized ? (warp_index() * kLongWarpRows + lane_index() / 4) * m.pitch
                                    : warp_index() * kLongWarpRows * kStagedHalfBytes)) {
        first_ = m.row(place.upper_row()) + first_chunk * m.chunk_bytes;
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
            const int row = place.upper_row() + i / 2 * (s.block_rows / kTiles) + i % 2;
            offsets_[i] = int(m.row(row) - m.row(place.upper_row()));
        }
        if (warp_index() * kLongWarpRows >= s.block_rows) return;
        if (m.quantized) fetch<format::Q8_0::kSpan>(m.span, m.pitch);
        if (has_halves(m)) fetch_halves(0, m.n_in - first_chunk * kChunk);
    }

    // `size` weights remain from the current chunk on. The chunk must have arrived.
    __device__ __forceinline__ void decode_half(int half, int size, bool is_last_step,
                                                Weights (&a)[kTiles]) {
        with_format(matrix_.type, [&](auto format) {
            using F = decltype(format);
            if constexpr (F::kChunkBytes == 2 * kStagedHalfBytes)
                return decode_halves<F>(half, size, is_last_step, a);
            const int quarter = own_quarter<F>(opaque(lane_index()), size);
            const auto* const books = &at<Codebooks>(dynamic_shared<uint8_t>() + sizeof(Shared));
#pragma unroll
            for (int i = 0; i < 2 * kTiles; ++i) {
                const uint8_t* row = first_ + offsets_[i];
                const int skew = int(uintptr_t(row)) & (16 - F::kAlignment);
                if (F::kQuantized) row = staged(i, F::kPitch) + skew;
                decode<F>(row, quarter, half, books, matrix_.scale, i % 2, a[i / 2]);
            }
            if (half == 0) return;
            first_ += F::kChunkBytes;
            __syncwarp();
            if (F::kQuantized && !is_last_step) fetch<F::kSpan>(F::kSpan, F::kPitch);
        });
    }

private:
    __device__ __forceinline__ uint8_t* staged(int i, int pitch) const {
        return dynamic_shared<uint8_t>() + (room_ + 8 * i * pitch);
    }

    // 16 bytes of lane `reader`'s i-th row. Neither the readers of one unit meet in the banks, nor
    // the writers of one reader's four.
    __device__ __forceinline__ uint8_t* unit(int i, int index, int reader) const {
        return dynamic_shared<uint8_t>() +
               (room_ + 16 * ((4 * i + index) * kWarp + (reader ^ index)));
    }

    __device__ __forceinline__ void fetch_halves(int half, int size) const {
        const int lane = lane_index(), index = lane % 4;
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
            const int first = (quarter * kQuarter < size ? quarter * kQuarter : 0) + 32 * half;
#pragma unroll
            for (int i = 0; i < 2 * kTiles; ++i) {
                cp_async_weights(unit(i, index, lane - index + quarter),
                                 first_ + offsets_[i] + 2 * first + 16 * index, true);
            }
        }
    }

    template <class F>
    __device__ __forceinline__ void decode_halves(int half, int size, bool is_last_step,
                                                  Weights (&a)[kTiles]) {
#pragma unroll
        for (int i = 0; i < 8 * kTiles; ++i) {
            float w[8];
            F::load(unit(i / 4, i % 4, lane_index()), w);
            pack_floats<F>(w, 1, i % 4, i / 4 % 2, a[i / 8]);
        }
        __syncwarp();
        first_ += half * F::kChunkBytes;
        if (!is_last_step) fetch_halves(1 - half, size - half * kChunk);
    }

    template <int kMaxSpan>
    __device__ __forceinline__ void fetch(int span, int pitch) const {
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i)
            stage_chunk<kMaxSpan>(staged(i, pitch), first_ + offsets_[i], lane_index() % 4 * 16,
                                  span);
    }

    const Matrix& matrix_;
    const int room_;
    const uint8_t* first_;     // the current chunk of this lane's first row
    int offsets_[2 * kTiles];  // from there to its other rows
};

// A crew's stage of tokens.
class InputFeed {
public:
    __device__ __forceinline__ InputFeed(const uint16_t* first, int stride, int n_tokens)
        : from_(first + (crew() * kStageTokens + own_token()) * stride + own_unit() * 8),
          stride_(stride),
          n_tokens_(n_tokens - crew() * kStageTokens - own_token()) {}

    // Starts to copy a step. The turn is too short for a trip to memory, so L2 gets the next one.
    __device__ __forceinline__ void fetch(bool is_last) {
        constexpr int kAtOnce = kCrew / kUnits;
        __half* const to =
            dynamic_shared<Shared>()->stages[crew()].element(own_token(), own_unit() * 8);
#pragma unroll
        for (int i = 0; i < kStageTokens; i += kAtOnce)
            cp_async_if(to + i * kPanel, from_ + i * stride_, i < n_tokens_);
        cp_async_commit();
        from_ += kStep;
        const int token = own_unit() % 8 * kAtOnce;
        if (!is_last && token < n_tokens_) prefetch_l2(from_ + token * stride_);
    }

private:
    static constexpr int kUnits = kStep / 8;

    __device__ __forceinline__ static int own_token() { return int(threadIdx.x) % kCrew / kUnits; }
    __device__ __forceinline__ static int own_unit() { return int(threadIdx.x) % kUnits; }

    const uint16_t* from_;
    const int stride_, n_tokens_;  // from this thread's first on
};

// Each 16 tokens' sums are added to the floats between the next 16's products. The branches hold
// the compiler to that order: left alone, it puts off all additions and runs out of registers.
template <int kFirstToken>
__device__ __forceinline__ void multiply(const Weights (&a)[kTiles], Inputs<kStageTokens>& b,
                                         int n_tokens, Sums<kLongTile> (&sums)[kTiles]) {
    HalfSums<kTiles, 2> last(a, b, 0);
#pragma unroll
    for (int token = 0; token < kStageTokens; token += 16) {
        if (kFirstToken + token >= opaque(n_tokens)) return;
        const HalfSums<kTiles, 2> done = last;
        if (token + 16 < kStageTokens) last = {a, b, token + 16};
        done.add_to(sums, kFirstToken + token);
    }
}

__global__ void __launch_bounds__(kThreads, 1)
    long_product_kernel(const __grid_constant__ Projection p, const __grid_constant__ Partition s) {
    start_next_grid();
    const int matrix = s.row_blocks.matrix_of(int(blockIdx.y));
    const int band = int(blockIdx.z) / s.n_parts;
    dense::Place place{matrix, (int(blockIdx.y) - s.row_blocks.first(matrix)) * s.block_rows,
                       int(band * gridDim.x + blockIdx.x) * kLongTile,
                       int(blockIdx.z) - band * s.n_parts};
    const int n_tokens = min(kLongTile, p.input.n_tokens - place.first_token);
    if (n_tokens <= 0) return;
    const Matrix& m = p.matrices[matrix];
    const int first_chunk = place.part * s.part_chunks;
    const int end_chunk = min(first_chunk + s.part_chunks, m.n_chunks());
    const bool multiplies = warp_index() * kLongWarpRows < s.block_rows &&
                            place.first_row + warp_index() * kWarpRows < m.n_out;

    Shared& shared = *dynamic_shared<Shared>();
    WeightFeed weights(m, s, place, sizeof(Shared) + p.input.books.bytes, first_chunk);
    copy_codebooks(p.input.books, &at<uint8_t>(&shared + 1));
    wait_for_inputs();
    if (int(threadIdx.x) < n_tokens)
        cp_async<4>(shared.scales + threadIdx.x, s.scales + place.first_token + threadIdx.x);
    const int stride = m.n_chunks() * kChunk;
    InputFeed inputs(s.inputs + int64_t(place.first_token) * stride + first_chunk * kChunk, stride,
                     n_tokens);
    cp_async_commit(), cp_async_wait();
    __syncthreads();

    Sums<kLongTile> sums[kTiles] = {};
    if (crew() == 1) end_turn();
#pragma unroll 1
    for (int step = 2 * first_chunk; step < 2 * end_chunk; ++step) {
        const bool is_last = step + 1 == 2 * end_chunk;
        cp_async_wait(), __syncwarp();
        inputs.fetch(is_last);
        Weights a[kTiles];
        if (multiplies) weights.decode_half(step % 2, m.n_in - step / 2 * kChunk, is_last, a);
        cp_async_commit();
        cp_async_wait<1>();  // the next weights stay in flight
        end_turn();
        if (multiplies) multiply<0>(a, shared.stages[0], n_tokens, sums);
        end_turn();
        if (multiplies && n_tokens > kStageTokens)
            multiply<kStageTokens>(a, shared.stages[1], n_tokens, sums);
        if (crew() == 0 || !is_last) end_turn();
    }
    if (!multiplies) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile, place.first_row += s.block_rows / kTiles)
        dense::finish<kLongTile>(p, s, place, n_tokens, shared.scales, sums[tile]);
}

}  // namespace

void launch_long(const Projection& p, const Partition& s, void* stream) {
    const int n_tiles = ceil_div(p.input.n_tokens, kLongTile), n_bands = ceil_div(n_tiles, kBand);
    const dim3 blocks(ceil_div(n_tiles, n_bands), s.row_blocks.size(), n_bands * s.n_parts);
    launch(long_product_kernel, {blocks, kThreads, long_shared_bytes(p, s.block_rows)}, stream, p,
           s);
}

}  // namespace qn::cuda::gemm
