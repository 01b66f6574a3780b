// All of the chunked delta rule that does not depend on the state. A block takes one chunk of one
// key head, with the value heads that read it.
#include "ops/cuda/delta/chunks.h"
#include "ops/cuda/delta/net.cuh"
#include "ops/cuda/delta/units.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

using Square = float[kChunkTokens][kChunkTokens];

template <int kDim>
struct Shared {
    union {
        HalfTile<kChunkTokens, kDim> qk[2];
        Square systems[kWarps];
        float units[2][kWarps];
    };
    float products[2][kChunkTokens][kChunkTokens + 8];  // Q K^T and K K^T
};

// Four channels of a token, which comes from the conv state if it is before the first.
__device__ __forceinline__ float4 conv_input(const DeltaArgs& args, int seq, int token,
                                             int channel) {
    if (token < 0) return ConvState(args, seq, channel).read<float4>(kConvHistory + token);
    if (token >= args.n_tokens) return {};
    return at<float4>(args.q[int64_t(seq) * args.n_tokens + token] + channel);
}

// A thread's share of one head in one chunk: four channels of a few consecutive tokens.
template <int kDim>
struct Strip {
    static constexpr int kTokens = kChunkTokens * (kDim / 4) / kThreads;
    int seq, first_token, column;

    // `rows` and `channel` are those of the head's first element.

    __device__ void load(float4* x, const DeltaArgs& args, Rows rows) const {
        const float* const first = rows[int64_t(seq) * args.n_tokens + first_token] + column;
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
            x[i] = first_token + i < args.n_tokens ? at<float4>(first + i * rows.stride) : float4{};
        }
    }

    __device__ void convolve(float4 (&x)[kTokens], const DeltaArgs& args, int channel) const {
        float4 window[kConvHistory + kTokens];
        load(window + kConvHistory, args, args.q.from(channel));
#pragma unroll
        for (int i = 0; i < kConvHistory; ++i) {
            window[i] = conv_input(args, seq, first_token + i - kConvHistory, channel + column);
        }
        float taps[4][kMaxConvTaps];
#pragma unroll
        for (int c = 0; c < 4; ++c) load_taps(taps[c], args.net, channel + column + c);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
            const auto term = [&](int j) {
                return window[i + j] * float4{taps[0][j], taps[1][j], taps[2][j], taps[3][j]};
            };
            x[i] = silu(term(0) + term(1) + term(2) + term(3));
        }
    }
};

// Each warp computes 16 rows of Q K^T or of K K^T.
template <int kDim>
__device__ void multiply_by_keys(Shared<kDim>& shared) {
    const int which = warp_index() / 2, first_row = warp_index() % 2 * 16, lane = lane_index();
    float sums[kChunkTokens / 8][4] = {};
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
        uint32_t left[4], right[4];
        shared.qk[which].load_left(left, first_row, d);
#pragma unroll
        for (int j = 0; j < kChunkTokens; j += 16) {
            shared.qk[1].load_right_transposed(right, j, d);
            mma_16x16(sums + j / 8, left, right);
        }
    }
#pragma unroll
    for (int i = 0; i < kChunkTokens / 4; ++i) {
        float* row = shared.products[which][first_row + lane / 4 + i % 2 * 8];
        at<float2>(row + i / 2 * 8 + lane % 4 * 2) = {sums[i / 2][i % 2 * 2],
                                                      sums[i / 2][i % 2 * 2 + 1]};
    }
}

// Lane j gives column j of a lower triangular matrix.
__device__ __forceinline__ void store_transposed(Triangle& to,
                                                 const float (&column)[kChunkTokens]) {
    const int j = lane_index();
#pragma unroll
    for (int i = 0; i < kChunkTokens; i += 8) {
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
    float column[kChunkTokens];
    // Each exponent is summed on its own: a difference of cumulative sums would cancel.
    float since_j = 0, up_to_j = 0;
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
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
    for (int i = 0; i < kChunkTokens; ++i) column[i] = 0;
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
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

// Only the first chunk's block reads a channel's conv state, so once it has, it can replace it.
__device__ void update_conv_state(const DeltaArgs& args, int seq, int channel) {
    float4 last[kConvHistory];
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i)
        last[i] = conv_input(args, seq, args.n_tokens - kConvHistory + i, channel);
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) ConvState(args, seq, channel).write(i, last[i]);
}

// A block's place: one chunk of one key head.
template <int kDim>
struct Job {
    static constexpr int kTokens = Strip<kDim>::kTokens;
    const DeltaArgs& args;
    const Chunks& chunks;
    int seq, key_head, chunk;
    int first_row = threadIdx.x / (kDim / 4) * kTokens;
    Strip<kDim> strip{seq, chunk * kChunkTokens + first_row, int(threadIdx.x) % (kDim / 4) * 4};

    __device__ ChunkMatrices& matrices(int head) const {
        return chunks.matrices[(int64_t(seq) * args.heads.n_value + head) * chunks.count + chunk];
    }

    __device__ void prepare_values(Shared<kDim>& shared) const {
        const DeltaHeads& heads = args.heads;
        for (int member = 0; member < heads.group(); ++member) {
            const int head = heads.value_head(key_head, member);
            const int channel = 2 * heads.key_width() + head * kDim;
            float4 x[kTokens];
            strip.convolve(x, args, channel);
            float largest = 0;
#pragma unroll
            for (const float4& v : x) {
                largest = fmaxf(
                    largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
            }
            float* const units = shared.units[member % 2];
            const float mine = warp_unit(largest);
            if (lane_index() == 0) units[warp_index()] = mine;
            __syncthreads();
            const float unit = warp_max<kWarps>(units[lane_index() % kWarps]);
            if (threadIdx.x == 0) matrices(head).value_unit = unit;
            const int64_t token = int64_t(seq) * args.n_tokens + strip.first_token;
            __half* const v =
                chunks.values + token * heads.value_width() + head * kDim + strip.column;
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                if (strip.first_token + i >= args.n_tokens) break;
                store_f16(v + i * heads.value_width(), x[i] * per_unit(unit));
            }
            if (chunk == 0 && first_row == 0) update_conv_state(args, seq, channel + strip.column);
        }
    }

    template <bool kNet>
    __device__ void prepare_keys(Shared<kDim>& shared) const {
        const DeltaHeads& heads = args.heads;
        __half* const qk =
            chunks.qk + ((int64_t(seq) * heads.n_key + key_head) * chunks.count + chunk) *
                            (2 * kChunkTokens * kDim);
        Gates gates = read_gates(warp_index());
#pragma unroll(kNet ? 1 : 2)
        for (int part = 0; part < 2; ++part) {
            float4 x[kTokens];
            if constexpr (kNet) {
                strip.convolve(x, args, part * heads.key_width() + key_head * kDim);
            } else {
                strip.load(x, args, (part ? args.k : args.q).from(key_head * kDim));
            }
#pragma unroll
            for (int i = 0; i < kTokens; ++i) {
                if constexpr (kNet) x[i] = x[i] * inverse_length<kDim>(x[i], args.net.eps);
                store_f16(&shared.qk[part].rows[first_row + i][strip.column], x[i]);
                store_f16(qk + (part * kChunkTokens + first_row + i) * kDim + strip.column, x[i]);
            }
        }
        __syncthreads();
        multiply_by_keys(shared);
        __syncthreads();

        // The last warps have the least to solve.
        const int part = (kThreads - 1 - threadIdx.x) / (kDim / 4);
        if (kNet && chunk == 0 && part < 2) {
            update_conv_state(args, seq, part * heads.key_width() + key_head * kDim + strip.column);
        }
        for (int member = warp_index(); member < heads.group(); member += kWarps) {
            if (member >= kWarps) gates = read_gates(member);
            solve(matrices(heads.value_head(key_head, member)), shared, gates);
        }
    }

    // Padding has g = beta = 0, and so leaves the state alone.
    __device__ Gates read_gates(int member) const {
        const int token = chunk * kChunkTokens + lane_index();
        if (member >= args.heads.group() || token >= args.n_tokens) return {};
        const Gating gating(args, args.heads.value_head(key_head, member));
        return gating.activate(args, gating.read(args, int64_t(seq) * args.n_tokens + token));
    }
};

// The next grid is not started early: its blocks would crowd onto the first free multiprocessors.
template <int kDim, bool kNet>
__global__ void __launch_bounds__(kThreads, 5)
    prepare(const __grid_constant__ DeltaArgs args, const __grid_constant__ Chunks chunks) {
    const int index = blockIdx.x / (kNet ? 2 : 1);
    const Job<kDim> job{args, chunks, int(blockIdx.y), index % args.heads.n_key,
                        index / args.heads.n_key};
    wait_for_inputs();
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    // Every other block of the net convolves the values, which nothing here has to wait for.
    if (kNet && blockIdx.x % 2) return job.prepare_values(shared);
    job.template prepare_keys<kNet>(shared);
}

}  // namespace

void prepare_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        const Grid grid{dim3(chunks.count * args.heads.n_key * (args.is_net ? 2 : 1), args.n_seqs),
                        kThreads, sizeof(Shared<dim()>)};
        launch(args.is_net ? prepare<dim(), true> : prepare<dim(), false>, grid, stream, args,
               chunks);
    });
}

}  // namespace qn::cuda
