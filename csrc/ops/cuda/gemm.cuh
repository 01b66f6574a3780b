// The heart of the matrix form: a block multiplies 128 rows by a tile of tokens.
//
// Weights take the tall side of the tensor cores, as an expert often has only a few tokens. Each
// warp stages 16 rows and decodes them straight into its operand registers, once for all tokens.
// The tokens' halves are shared by the block, and arrive half a chunk, a step, at a time.
#pragma once

#include <algorithm>
#include <type_traits>

#include "ops/cuda/gemm.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/staging.cuh"
#include "ops/cuda/wgmma.cuh"

namespace qn::cuda::gemm {

inline constexpr int kWarps = 8, kThreads = kWarps * kWarp;
inline constexpr int kStripRows = 8, kBlockRows = 2 * kStripRows * kWarps;
inline constexpr int kStep = kChunk / 2, kSlices = kStep / 16;

// Blocks that fit on a multiprocessor hide each other's decoding and waiting.
constexpr int resident_blocks(int tile_tokens) { return tile_tokens <= 32 ? 3 : 2; }

// A block's shared memory: two steps of inputs, each warp's weights, a word for each token, and the
// codebooks.
struct Layout {
    Layout(int tile_tokens, int pitch, const Codebooks* books) : strip_bytes(kStripRows * pitch) {
        const Gpu& gpu = current_gpu();
        const auto total = [&] {
            return tile_tokens * (4 * kStep + 4) + 2 * kWarps * n_buffers * strip_bytes +
                   codebook_bytes(books);
        };
        if (size_t(total() + 1024) * resident_blocks(tile_tokens) > gpu.shared_bytes + 1024 ||
            knob("G_SINGLE", 0))
            n_buffers = 1;
        bytes = total();
        warpgroups = gpu.capability == 90 && knob("G_WGMMA", 1);
        ahead = knob("G_AHEAD", n_buffers == 1 || pitch == 0);
    }

    int strip_bytes;
    int n_buffers = 2;  // for a warp's weights
    int bytes;
    int ahead;
    bool warpgroups;
};

// Floats need no decoding, and would fill shared memory, so lanes load them themselves.
inline int staged_pitch(const Matrix& m) { return m.quantized ? m.pitch : 0; }

// Calls visit() with tile_tokens as a constant.
template <class Visit>
void with_tile_tokens(int tile_tokens, Visit visit) {
    if (tile_tokens == 32) return visit(std::integral_constant<int, 32>{});
    if (tile_tokens == 64) return visit(std::integral_constant<int, 64>{});
    visit(std::integral_constant<int, 128>{});
}

// Decodes one group of this lane's row into its registers of the left operands.
template <int kSide>
__device__ __forceinline__ void decode(const Strip& strip, int chunk, int half,
                                       const uint8_t* buffer, const Codebooks* books,
                                       uint32_t (&a)[kSlices][4]) {
    const int row = lane_index() / 4, quarter = strip.quarter(chunk);
    const uint8_t* staged = strip.staged(row, chunk, buffer);
    with_format(strip.matrix.type, [&](auto format) {
        using F = decltype(format);
        if constexpr (F::kQuantized) {
            const Group group = F::decode(staged, quarter, half, books);
#pragma unroll
            for (int i = 0; i < 2 * kSlices; ++i) {
                // A byte under 0x64 is the half 1024 + byte.
                const uint32_t biased = __byte_perm(group.q[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140);
                const __half2 q =
                    __hsub2(bit_cast<__half2>(biased), __float2half2_rn(1024 + F::kZero));
                const int part = 2 * i / F::kSpan;
                const __half2 scale = __float2half2_rn(group.scale[part]);
                a[i / 2][i % 2 * 2 + kSide] = bit_cast<uint32_t>(
                    F::kHasMin ? __hfma2(q, scale, __float2half2_rn(-group.min[part]))
                               : __hmul2(q, scale));
            }
        } else {
            const uint8_t* p = row < strip.n_rows ? strip.address(row, chunk) : strip.matrix.data;
            p += (quarter * kQuarter + 32 * half) * F::kBytes;
#pragma unroll
            for (int i = 0; i < kSlices; i += 2) {
                float w[8];
                F::load(p + 4 * i * F::kBytes, w);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    a[i + j / 2][j % 2 * 2 + kSide] = pack_f16(w[2 * j], w[2 * j + 1]);
                }
            }
        }
    });
}

template <int kTokens>
class Block {
public:
    // sums[i][2 side + j] belongs to row lane / 4 of a strip and token 8 i + 2 (lane % 4) + j.
    using Sums = float[kTokens / 8][4];

    __device__ __forceinline__ explicit Block(const Layout& layout) : layout_(layout) {}

    // A word for each token of the tile, for the caller's use.
    __device__ __forceinline__ int* notes() const { return &at<int>(weights(kWarps, 0, 0)); }

    __device__ __forceinline__ const Codebooks* stage(const Codebooks* books) const {
        return stage_codebooks(books, &at<uint8_t>(notes() + kTokens));
    }

    // Call it, and then run(). A Job has:
    //   n_tokens, first_chunk, end_chunk, n_passes
    //   strip(pass, side)      this warp's rows
    //   input(token)           a row of halves
    //   finish(pass, sums)
    template <class Job>
    __device__ __forceinline__ void start(const Job& job) const {
        fetch_weights(job, 0, job.first_chunk, 0);
        cp_async_commit();
    }

    template <class Job>
    __device__ __forceinline__ void run(const Job& job, const Codebooks* books) const {
        const bool two_buffers = layout_.n_buffers == 2;
        fetch_inputs(job, 2 * job.first_chunk);
        int turn = 0;
#pragma unroll 1
        for (int pass = 0; pass < job.n_passes; ++pass) {
            Sums sums = {};
#pragma unroll 1
            for (int step = 2 * job.first_chunk; step < 2 * job.end_chunk; ++step) {
                const int chunk = step / 2, half = step % 2;
                const bool wraps = chunk + 1 == job.end_chunk;
                const int next_pass = pass + wraps,
                          next_chunk = wraps ? job.first_chunk : chunk + 1;
                const bool more = next_pass < job.n_passes;

                // Halfway through a chunk, the next one's weights may stay in flight.
                half ? cp_async_wait<1>() : cp_async_wait<0>();
#ifdef QN_WGMMA
                wgmma::publish();
#endif
                __syncthreads();
                if (!half || more) fetch_inputs(job, half ? 2 * next_chunk : step + 1);
                if (!half && more) {
                    if (two_buffers) fetch_weights(job, next_pass, next_chunk, turn ^ 1);
                    if (layout_.ahead) {
#pragma unroll 1
                        for (int side = 0; side < 2; ++side)
                            job.strip(next_pass, side).prefetch(next_chunk);
                    }
                }
                cp_async_commit();

                uint32_t a[kSlices][4];
                decode<0>(job.strip(pass, 0), chunk, half, weights(warp_index(), turn, 0), books,
                          a);
                decode<1>(job.strip(pass, 1), chunk, half, weights(warp_index(), turn, 1), books,
                          a);
                if (half && more && !two_buffers) {
                    __syncwarp();
                    fetch_weights(job, next_pass, next_chunk, 0);
                    cp_async_commit();
                }
                turn ^= half && two_buffers;
                multiply<kTokens>(job.n_tokens, a, inputs(half), sums);
            }
            job.finish(pass, sums);
        }
    }

private:
    // A step's inputs are two panels of 64 halves a token, swizzled as wgmma::describe() says.
    static constexpr int kPanelBytes = kTokens * 128;
    static constexpr int kTokenGrain = std::max(16, kTokens / 4);

    __device__ __forceinline__ static uint8_t* inputs(int half) {
        return dynamic_shared<uint8_t>() + half * 2 * kPanelBytes;
    }

    __device__ __forceinline__ static int input_offset(int token, int unit) {
        return unit / 8 * kPanelBytes + token * 128 + ((unit ^ token) & 7) * 16;
    }

    __device__ __forceinline__ uint8_t* weights(int warp, int turn, int side) const {
        return inputs(2) + ((warp * layout_.n_buffers + turn) * 2 + side) * layout_.strip_bytes;
    }

    template <class Job>
    __device__ __forceinline__ void fetch_weights(const Job& job, int pass, int chunk,
                                                  int turn) const {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const Strip strip = job.strip(pass, side);
            if (strip.matrix.quantized) strip.stage(chunk, weights(warp_index(), turn, side));
        }
    }

    template <class Job>
    __device__ __forceinline__ static void fetch_inputs(const Job& job, int step) {
        const int first = int(threadIdx.x / 16), unit = int(threadIdx.x % 16);
        uint8_t* to = inputs(step % 2) + input_offset(first, unit);
#pragma unroll
        for (int i = 0; i < kTokens; i += kThreads / 16) {
            if (first + i < job.n_tokens) {
                cp_async(to + i * 128, job.input(first + i) + (step * kStep + 8 * unit));
            }
        }
        cp_async_commit();
    }

    // Multiplies as few columns as cover n_tokens. Those beyond it hold garbage, which stays there.
    template <int kColumns>
    __device__ __forceinline__ void multiply(int n_tokens, uint32_t (&a)[kSlices][4],
                                             const uint8_t* b, Sums& sums) const {
#ifdef QN_WGMMA
        if (layout_.warpgroups) return multiply_by_warpgroup<kColumns>(n_tokens, a, b, sums);
#endif
#pragma unroll
        for (int first = 0; first < kColumns; first += kTokenGrain) {
            if (first >= n_tokens) break;
#pragma unroll
            for (int slice = 0; slice < kSlices; slice += 2) {
#pragma unroll
                for (int token = first; token < first + kTokenGrain; token += 8) {
                    uint32_t r[4];
                    const int lane = lane_index();
                    ldmatrix(r, b + token * 128 + input_offset(lane % 8, 2 * slice + lane / 8));
                    mma_f16(sums[token / 8], a[slice], r[0], r[1]);
                    mma_f16(sums[token / 8], a[slice + 1], r[2], r[3]);
                }
            }
        }
    }

#ifdef QN_WGMMA
    template <int kColumns>
    __device__ __forceinline__ static void multiply_by_warpgroup(int n_tokens,
                                                                 uint32_t (&a)[kSlices][4],
                                                                 const uint8_t* b, Sums& sums) {
        if constexpr (kColumns > kTokenGrain) {
            if (n_tokens <= kColumns - kTokenGrain) {
                return multiply_by_warpgroup<kColumns - kTokenGrain>(n_tokens, a, b, sums);
            }
        }
        const auto pin_sums = [&] {
#pragma unroll
            for (int i = 0; i < kColumns / 2; ++i) wgmma::pin(sums[i / 4][i % 4]);
        };
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) wgmma::pin(a[i / 4][i % 4]);
        pin_sums();
        const uint64_t panels = wgmma::describe(b);
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
            wgmma::multiply<kColumns>(sums, a[slice], panels + input_offset(0, 2 * slice) / 16);
        }
        wgmma::finish();
        pin_sums();
    }
#endif

    const Layout& layout_;
};

}  // namespace qn::cuda::gemm
