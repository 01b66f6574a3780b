// All of the chunked delta rule that does not depend on the state. A block takes one chunk of one
// key head, with the value heads that read it.
#include "ops/cuda/delta/chunks.h"
#include "ops/cuda/delta/net.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

using Square = float[kChunk][kChunk];

template <int kDim>
struct Shared {
    union {
        HalfTile<kChunk, kDim> qk[2];
        Square systems[kWarps];
    };
    float products[2][kChunk][kChunk + 8];  // Q K^T and K K^T
};

// A thread's share of one head in one chunk: four channels of a few consecutive tokens.
template <int kDim>
struct Strip {
    static constexpr int kTokens = kChunk * (kDim / 4) / kThreads;
    int seq, first_token, column;

    __device__ float4 input(const DeltaArgs& args, Rows rows, int token) const {
        if (token >= args.n_tokens) return {};
        return at<float4>(rows[int64_t(seq) * args.n_tokens + token] + column);
    }

    // `rows` and `channel` are those of the head's first element.
    __device__ void load(float4 (&x)[kTokens], const DeltaArgs& args, Rows rows) const {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) x[i] = input(args, rows, first_token + i);
    }

    __device__ void convolve(float4 (&x)[kTokens], const DeltaArgs& args, int channel) const {
        float4 window[kConvHistory + kTokens], taps[kMaxConvTaps];
#pragma unroll
        for (int i = 0; i < kConvHistory + kTokens; ++i) {
            const int token = first_token + i - kConvHistory;
            if (i >= kConvHistory || token >= 0) {
                window[i] = input(args, args.q.from(channel), token);
            } else {
                const float* row = conv_history(args, seq, kConvHistory + token);
                window[i] = row ? at<float4>(row + channel + column) : float4{};
            }
        }
#pragma unroll
        for (int i = 0; i < kMaxConvTaps; ++i) {
            const auto tap = [&](int c) { return conv_tap(args.net, channel + column + c, i); };
            taps[i] = {tap(0), tap(1), tap(2), tap(3)};
        }
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
            float4 sum = window[i] * taps[0];
#pragma unroll
            for (int j = 1; j < kMaxConvTaps; ++j) sum = sum + window[i + j] * taps[j];
            x[i] = silu(sum);
        }
    }
};

// Oldest first, so that a call shorter than the conv moves what it keeps before overwriting it.
__device__ void update_conv_state(const DeltaArgs& args, int seq, int channel) {
    for (int i = 0; i < kConvHistory; ++i) {
        float* row = conv_history(args, seq, i);
        if (!row) continue;
        const int token = args.n_tokens - kConvHistory + i;
        row[channel] = token >= 0 ? args.q[int64_t(seq) * args.n_tokens + token][channel]
                                  : conv_history(args, seq, i + args.n_tokens)[channel];
    }
}

// Each warp computes 16 rows of Q K^T or of K K^T.
template <int kDim>
__device__ void multiply_by_keys(Shared<kDim>& shared) {
    const int which = warp_index() / 2, first_row = warp_index() % 2 * 16, lane = lane_index();
    float sums[kChunk / 8][4] = {};
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
        uint32_t left[4], right[4];
        shared.qk[which].load_left(left, first_row, d);
#pragma unroll
        for (int j = 0; j < kChunk; j += 16) {
            shared.qk[1].load_right_transposed(right, j, d);
            mma_16x16(sums + j / 8, left, right);
        }
    }
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i) {
        float* row = shared.products[which][first_row + lane / 4 + i % 2 * 8];
        at<float2>(row + i / 2 * 8 + lane % 4 * 2) = {sums[i / 2][i % 2 * 2],
                                                      sums[i / 2][i % 2 * 2 + 1]};
    }
}

// Lane j gives column j of a lower triangular matrix.
__device__ __forceinline__ void store_transposed(Triangle& to, const float (&column)[kChunk]) {
    const int j = lane_index();
#pragma unroll
    for (int i = 0; i < kChunk; i += 8) {
        if (i / 16 < j / 16) continue;
        const float* x = column + i;
        at<uint4>(to.tiles[j / 16 + i / 16][i / 8 % 2][j % 16]) = {
            pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7])};
    }
}

// One warp's work for one value head. Lane j has token j's gates, and computes column j.
template <int kDim>
__device__ void solve(ChunkMatrices& out, Shared<kDim>& shared, Gates gates) {
    const int j = lane_index();
    Square& system = shared.systems[warp_index()];
    float column[kChunk];
    // Each exponent is summed on its own: a difference of cumulative sums would cancel.
    float since_j = 0, up_to_j = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
        const float g = __shfl_sync(kAllLanes, gates.g, i);
        const float beta = __shfl_sync(kAllLanes, gates.beta, i);
        if (i > j) since_j += g;
        if (i <= j) up_to_j += g;
        const float decay = fast_exp(since_j);
        column[i] = i >= j ? shared.products[0][i][j] * decay : 0.f;
        system[i][j] = i > j ? -beta * shared.products[1][i][j] * decay : 0.f;
    }
    store_transposed(out.p, column);
    out.from_start[j] = fast_exp(up_to_j);
    out.to_end[j] = fast_exp(since_j);
    __syncwarp();

    // Forward substitution, which unlike repeated squaring stays accurate on identical keys.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) column[i] = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
        float sum = i == j ? gates.beta : 0.f;
#pragma unroll
        for (int m = 0; m < i; m += 4) {
            const float4 solved{column[m], column[m + 1], column[m + 2], column[m + 3]};
            sum = dot(at<float4>(&system[i][m]), solved, sum);
        }
        column[i] = sum;
    }
    store_transposed(out.t, column);
    __syncwarp();
}

template <int kDim, bool kNet>
__global__ void __launch_bounds__(kThreads, 5) prepare(const DeltaArgs args, const Chunks chunks) {
    constexpr int kTokens = Strip<kDim>::kTokens;
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    const DeltaHeads& heads = args.heads;
    const int key_head = blockIdx.x % heads.n_key, chunk = blockIdx.x / heads.n_key,
              seq = blockIdx.y;
    const int first_row = threadIdx.x / (kDim / 4) * kTokens;
    const Strip<kDim> strip{seq, chunk * kChunk + first_row, int(threadIdx.x) % (kDim / 4) * 4};
    const int64_t first_token = int64_t(seq) * args.n_tokens;
    // Parts 0 and 1 are q and k, and the rest are the net's values.
    const int n_parts = kNet ? 2 + heads.group() : 2;
    const auto first_channel = [&](int part) {
        return part < 2 ? part * heads.key_width() + key_head * kDim
                        : 2 * heads.key_width() + heads.value_head(key_head, part - 2) * kDim;
    };

    // The next grid is not started early: its blocks would crowd onto the first free
    // multiprocessors.
    wait_for_inputs();
    __half* const qk =
        chunks.qk +
        ((int64_t(seq) * heads.n_key + key_head) * chunks.count + chunk) * (2 * kChunk * kDim);
#pragma unroll(kNet ? 1 : 2)
    for (int part = 0; part < n_parts; ++part) {
        float4 x[kTokens];
        if constexpr (kNet) {
            strip.convolve(x, args, first_channel(part));
        } else {
            strip.load(x, args, (part ? args.k : args.q).from(key_head * kDim));
        }
        if (part < 2) {
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                if constexpr (kNet) x[i] = x[i] * inverse_length<kDim>(x[i], args.net.eps);
                const uint2 halves = pack_f16(x[i]);
                at<uint2>(&shared.qk[part].rows[first_row + i][strip.column]) = halves;
                at<uint2>(qk + (part * kChunk + first_row + i) * kDim + strip.column) = halves;
            }
        } else {
            __half* const v = chunks.values +
                              (first_token + strip.first_token) * heads.value_width() +
                              first_channel(part) - 2 * heads.key_width() + strip.column;
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                if (strip.first_token + i < args.n_tokens)
                    at<uint2>(v + i * heads.value_width()) = pack_f16(x[i]);
            }
        }
    }
    __syncthreads();
    multiply_by_keys(shared);
    __syncthreads();

    for (int i = warp_index(); i < heads.group(); i += kWarps) {
        const int head = heads.value_head(key_head, i), token = chunk * kChunk + lane_index();
        // Padding has g = beta = 0, and so leaves the state alone.
        const Gates gates = token < args.n_tokens
                                ? Gating(args, head).read(args, first_token + token, head)
                                : Gates{};
        solve(chunks.matrices[(int64_t(seq) * heads.n_value + head) * chunks.count + chunk], shared,
              gates);
    }
    // No other block reads these channels' conv state.
    if (kNet && chunk == 0) {
        for (int i = threadIdx.x; i < n_parts * kDim; i += kThreads) {
            update_conv_state(args, seq, first_channel(i / kDim) + i % kDim);
        }
    }
}

}  // namespace

void prepare_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        const Grid grid{dim3(chunks.count * args.heads.n_key, args.n_seqs), kThreads,
                        sizeof(Shared<dim()>)};
        launch(args.is_net ? prepare<dim(), true> : prepare<dim(), false>, grid, stream, args,
               chunks);
    });
}

}  // namespace qn::cuda
