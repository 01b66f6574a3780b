// The heart of the vector form: a warp multiplies some chunks of some rows by a few tokens.
//
// Warps split a row's chunks, not the rows. So each loads and converts only its own inputs, no
// barrier stands between the previous kernel's end and the products, and the norm's factor, which
// needs the whole token, is applied to the sums.
#pragma once

#include <algorithm>

#include "ops/cuda/launch.h"
#include "ops/cuda/products/gemv.h"
#include "ops/cuda/products/gemv_input.cuh"
#include "ops/cuda/products/staging.cuh"

namespace qn::cuda::gemv {

inline constexpr int kTileRows = 16, kFloatTileRows = 4;

// A block's shared memory: for each warp its scratch, sums and weights; then what the block shares.
struct Layout {
    static constexpr int kScratchBytes = sizeof(Digits::Scratch);

    Layout() = default;

    // A warp has `depth` (1 or 2) buffers for a chunk of its rows, and for each token a sum for
    // each row and then the sum of squares.
    Layout(int n_warps, int depth, int buffer_bytes, int n_rows, int n_tokens)
        : n_warps(n_warps),
          depth(depth),
          token_sums(n_rows + 1),
          buffer_bytes(buffer_bytes),
          weights_offset(kScratchBytes + round_up(4 * n_tokens * token_sums, 16)),
          warp_bytes(weights_offset + depth * buffer_bytes) {}

    // The decoders read up to a word past a chunk, which the slots absorb.
    size_t bytes(const Codebooks* books) const {
        return n_warps * warp_bytes + sizeof(int2[kWarp]) + codebook_bytes(books);
    }

    __device__ __forceinline__ uint8_t* base(int warp) const {
        return dynamic_shared<uint8_t>() + warp * warp_bytes;
    }

    // Room for a Choice in each lane.
    __device__ __forceinline__ uint8_t* slots() const { return base(n_warps); }

    __device__ __forceinline__ const Codebooks* stage(const Codebooks* books) const {
        return stage_codebooks(books, slots() + sizeof(int2[kWarp]));
    }

    // A row's sum and the sum of squares over some warps, in a fixed order.
    __device__ __forceinline__ float2 totals(int first_warp, int count, int token, int row) const {
        const uint8_t* sums = base(first_warp) + kScratchBytes + 4 * token * token_sums;
        float2 total = {};
        for (int first = 0; first < count; first += 8) {
#pragma unroll
            for (int i = first; i < first + 8; ++i) {
                const float* mine = &at<float>(sums + i * warp_bytes);
                total.x += i < count ? mine[row] : 0;
                total.y += i < count ? mine[token_sums - 1] : 0;
            }
        }
        return total;
    }

    int n_warps, depth, token_sums, buffer_bytes, weights_offset, warp_bytes;
};

// One warp's work: chunks first_chunk, first_chunk + chunk_step and so on.
struct Task {
    const Matrix& matrix;
    int expert, first_row, n_rows;
    int first_chunk, chunk_step;
    const float* x;
    int64_t x_stride;
    int n_tokens;
    const float* norm;
};

// sums[r] += row r . x. `mine` is this lane's staged row of the first eight.
template <class F>
__device__ __forceinline__ void add_quantized(const uint8_t* mine, int n_rows, int quarter,
                                              const Digits& x, const Codebooks* books,
                                              float* sums) {
    constexpr int kWords = F::kScaled / 4;
    const int lane = lane_index();
    const bool odd = lane % 2;
#pragma unroll 1
    for (int first = 0; first < n_rows; first += kTileRows, mine += kTileRows * F::kPitch) {
        const uint8_t* lower = first + 8 < n_rows ? mine + 8 * F::kPitch : mine;
        float dots[2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Group w[2] = {F::decode(mine, quarter, half, books),
                                F::decode(lower, quarter, half, books)};
#pragma unroll
            for (int part = 0; part < 8 / kWords; ++part) {
                int d[4] = {};
#pragma unroll
                for (int i = part * kWords; i < (part + 1) * kWords; i += 2) {
                    mma_u8_s8(d, {w[0].q[i], w[1].q[i], w[0].q[i + 1], w[1].q[i + 1]},
                              x.words[8 * half + i], x.words[8 * half + i + 1]);
                }
                const int sum = x.sums[2 * half + part] + (kWords == 8 ? x.sums[2 * half + 1] : 0);
#pragma unroll
                for (int r = 0; r < 2; ++r) {
                    const int dot = 256 * d[2 * r] + d[2 * r + 1] - F::kZero * sum;
                    dots[r] += w[r].scale[part] * float(dot);
                    if constexpr (F::kHasMin) dots[r] -= w[r].min[part] * float(sum);
                }
            }
        }
        // Even lanes collect the upper row and odd lanes the lower.
        float dot =
            __shfl_xor_sync(kAllLanes, odd ? dots[0] : dots[1], 1) + (odd ? dots[1] : dots[0]);
        dot += __shfl_xor_sync(kAllLanes, dot, 2);
        const int row = first + lane / 4 + 8 * odd;
        if (lane % 4 < 2 && row < n_rows) sums[row] += dot * x.unit;
    }
}

// The same for floats. `mine` is this lane's 8 weights of the first row.
template <class F>
__device__ __forceinline__ void add_floating(const uint8_t* mine, int n_rows, const Values& x,
                                             float* sums) {
    const int lane = lane_index();
#pragma unroll 1
    for (int first = 0; first < n_rows; first += kFloatTileRows) {
        float dots[kFloatTileRows] = {};
#pragma unroll
        for (int r = 0; r < kFloatTileRows; ++r) {
            float w[8];
            F::load(mine + (first + r) * F::kPitch, w);
#pragma unroll
            for (int i = 0; i < 8; ++i) dots[r] += w[i] * x.v[i];
        }
        // Each exchange halves the rows that a lane sums, until lanes 8r to 8r + 7 hold row r.
        const auto fold = [&](float a, float b, int bit) {
            return (lane & bit ? b : a) + __shfl_xor_sync(kAllLanes, lane & bit ? a : b, bit);
        };
        const float even = fold(dots[0], dots[2], 16), odd = fold(dots[1], dots[3], 16);
        const float dot = warp_sum<8>(fold(even, odd, 8));
        if (lane % 8 == 0 && first + lane / 8 < n_rows) sums[first + lane / 8] += dot;
    }
}

// Weights don't depend on the previous kernel, so this starts to load them and only then calls
// wait(), which must call wait_for_inputs(). It leaves the warp's sums in shared memory.
template <class F, class Wait>
__device__ __forceinline__ void multiply(const Task& task, const Layout& layout, int warp,
                                         const Codebooks* books, Wait wait) {
    const Matrix& matrix = task.matrix;
    const int lane = lane_index(), n_in = matrix.n_in, n_chunks = matrix.n_chunks();
    const int n_rows = min(task.n_rows, matrix.n_out - task.first_row);
    uint8_t* const base = layout.base(warp);
    float* const sums = &at<float>(base + Layout::kScratchBytes);
    const uint8_t* const own_row = matrix.row(task.expert, task.first_row + lane / 4);

    const auto fetch = [&](int chunk, int buffer) {
        if (chunk < n_chunks) {
            const uint8_t* from = own_row + chunk * F::kChunkBytes;
            uint8_t* to = base + buffer + lane / 4 * F::kPitch;
            // A partial chunk of floats would overrun by more than the slack behind a matrix.
            const int span =
                F::kQuantized ? F::kSpan : min(F::kSpan, matrix.row_bytes - chunk * F::kChunkBytes);
#pragma unroll 1
            for (int row = lane / 4; row < n_rows; row += 8) {
                stage_chunk<F::kSpan>(to, from, span);
                from += 8 * matrix.row_bytes, to += 8 * F::kPitch;
            }
        }
        cp_async_commit();
    };
    int chunk = task.first_chunk, buffer = layout.weights_offset;
#pragma unroll 1
    for (int i = 0; i < layout.depth; ++i) {
        fetch(chunk + i * task.chunk_step, buffer + i * layout.buffer_bytes);
    }
    const auto first_input = [&](int chunk) { return chunk * kChunk + 8 * lane; };
    if (task.norm && first_input(chunk) < n_in) prefetch_l2(task.norm + first_input(chunk));
#pragma unroll 1
    for (int i = lane; i < task.n_tokens * layout.token_sums; i += kWarp) sums[i] = 0;
    __syncwarp();
    wait();

    Values next = Values::load(task.x + first_input(chunk), first_input(chunk) < n_in);
#pragma unroll 1
    for (int token = 0; chunk < n_chunks;) {
        const bool present = first_input(chunk) < n_in, last_token = token + 1 == task.n_tokens;
        const int next_token = last_token ? 0 : token + 1;
        const int next_chunk = last_token ? chunk + task.chunk_step : chunk;
        const Values norm = Values::load(task.norm + first_input(chunk), task.norm && present);
        Values x = next;
        next = Values::load(task.x + next_token * task.x_stride + first_input(next_chunk),
                            first_input(next_chunk) < n_in);
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            squares += x.v[i] * x.v[i];
            if (task.norm) x.v[i] *= norm.v[i];
        }
        squares = warp_sum(squares);
        Digits digits;
        if constexpr (F::kQuantized) digits.convert(x, at<Digits::Scratch>(base));
        float* const token_sums = sums + token * layout.token_sums;
        if (lane == 0) token_sums[layout.token_sums - 1] += squares;

        layout.depth == 2 ? cp_async_wait<1>() : cp_async_wait<0>();
        __syncwarp();
        if constexpr (F::kQuantized) {
            const int skew = staged_skew<F>(own_row + chunk * F::kChunkBytes);
            add_quantized<F>(base + buffer + lane / 4 * F::kPitch + skew, n_rows,
                             own_quarter(chunk, n_in), digits, books, token_sums);
        } else {
            add_floating<F>(base + buffer + (present ? 8 * lane * F::kBytes : 0), n_rows, x,
                            token_sums);
        }
        if (next_chunk >= n_chunks) break;
        if (last_token) {
            __syncwarp();
            fetch(chunk + layout.depth * task.chunk_step, buffer);
            if (layout.depth == 2)
                buffer ^= layout.weights_offset ^ (layout.weights_offset + layout.buffer_bytes);
        }
        token = next_token, chunk = next_chunk;
    }
}

// The same for any format, and then a block-wide barrier.
template <class Wait>
__device__ __forceinline__ void run(const Task& task, const Layout& layout, int warp,
                                    const Codebooks* books, Wait wait) {
    with_format(task.matrix.type,
                [&](auto format) { multiply<decltype(format)>(task, layout, warp, books, wait); });
    __syncthreads();
}

// A buffer for a chunk of n_rows. Lanes read whole groups of rows, and discard those past the last.
inline int buffer_bytes(const Matrix& m, int n_rows) {
    return round_up(n_rows, m.quantized ? 8 : kFloatTileRows) * m.pitch;
}

// As few warps as take no more turns over `count` chunks than `most` would.
inline int even_warps(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

}  // namespace qn::cuda::gemv
