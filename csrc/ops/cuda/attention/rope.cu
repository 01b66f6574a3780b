// Q and K norm, RoPE and the cache write. A warp takes one head of one token, a lane every 32nd
// element, which makes a Q8_0 block one element of each lane.
#include <cmath>

#include "ops/cuda/attention/attention.h"
#include "ops/cuda/attention/q8.cuh"
#include "ops/cuda/launch.h"
#include "ops/rope_angles.h"

namespace qn::cuda {
namespace {

constexpr int kWarps = 4;

// Pair i turns by position * ratio^i. At position 262,144 a float32 angle is off by a hundredth, so
// whole turns are removed in float64, with the few multiplications that consumer cards can afford.
struct Frequencies {
    static constexpr int kBits = 7;
    RopeStretch stretch;
    double powers[kBits];  // ratio^(2^bit)

    __device__ float half_turns(int position, int pair) const {
        double turns = position * 0.15915494309189533577 * stretch(pair);  // 1 / (2 pi)
#pragma unroll
        for (int bit = 0; bit < kBits; ++bit) {
            if (pair >> bit & 1) turns *= powers[bit];
        }
        return 2 * float(turns - rint(turns));
    }
};

template <int kCount>
__device__ __forceinline__ void store_in_cache(char* head, bool is_q8, const float (&x)[kCount]) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        if (is_q8) {
            Q8Block& block = reinterpret_cast<Q8Block*>(head)[i];
            // Magnitudes order as their bits do.
            const float scale =
                __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fabsf(x[i])))) / 127;
            block.codes[lane] = int8_t(scale > 0 ? roundf(x[i] / scale) : 0.f);
            if (lane == 0) block.scale = __float2half_rn(scale);
        } else {
            reinterpret_cast<uint16_t*>(head)[kWarp * i + lane] = uint16_t(pack_f16(x[i], 0));
        }
    }
}

template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope(const RopeArgs args, const Frequencies frequencies) {
    constexpr int kCount = kDim / kWarp;
    __shared__ float exchange[kWarps][kDim];
    start_next_grid();
    const AttentionHeads& heads = args.heads;
    // Queries, then keys, then values.
    const int head = blockIdx.y * kWarps + warp_index(), token = blockIdx.x, lane = lane_index();
    if (head >= heads.n_query + 2 * heads.n_kv) return;
    const bool is_query = head < heads.n_query, is_value = head >= heads.n_query + heads.n_kv;
    const int kv_head = head - heads.n_query - (is_value ? heads.n_kv : 0);
    const int position = args.positions[token], half = heads.rope_dim / 2;
    const float* input = is_query ? args.q_gate[token] + 2 * head * kDim
                                  : (is_value ? args.v : args.k)[token] + kv_head * kDim;

    float weight[kCount], x[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
        weight[i] = (is_query ? args.q_norm : args.k_norm)[kWarp * i + lane];
    const CacheRows cache = is_value ? args.values : args.keys;
    char* const page = cache.page(args.n_tokens == 1 ? token : 0, position);
    float sine, cosine;
    sincospif(frequencies.half_turns(position, lane), &sine, &cosine);

    wait_for_inputs();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
        x[i] = input[kWarp * i + lane];
        sum += x[i] * x[i];
    }
    if (!is_value) {
        float* const row = exchange[warp_index()];
#pragma unroll
        for (int i = 0; i < kCount; ++i) row[kWarp * i + lane] = x[i] * weight[i];
        __syncwarp();
        for (int pair = lane; pair < half; pair += kWarp) {
            if (pair != lane) sincospif(frequencies.half_turns(position, pair), &sine, &cosine);
            const float magnitude = frequencies.stretch.magnitude;
            const float a = row[pair] * magnitude, b = row[pair + half] * magnitude;
            row[pair] = a * cosine - b * sine;
            row[pair + half] = a * sine + b * cosine;
        }
        __syncwarp();
        const float scale = rsqrtf(warp_sum(sum) / kDim + (is_query ? args.q_eps : args.k_eps));
#pragma unroll
        for (int i = 0; i < kCount; ++i) x[i] = row[kWarp * i + lane] * scale;
    }

    if (is_query) {
        float* const y = args.y + (int64_t(token) * heads.n_query + head) * kDim + lane;
#pragma unroll
        for (int i = 0; i < kCount; ++i) y[kWarp * i] = x[i];
    } else {
        store_in_cache(page + cache.head(position, kv_head, kDim), cache.is_q8, x);
    }
}

}  // namespace

void norm_rope_store(const RopeArgs& args, void* stream) {
    const AttentionHeads& heads = args.heads;
    Frequencies frequencies{RopeStretch(heads), {}};
    for (int bit = 0; bit < Frequencies::kBits; ++bit) {
        frequencies.powers[bit] =
            std::pow(double(heads.rope_base), -2.0 * (1 << bit) / heads.rope_dim);
    }
    const dim3 blocks(args.size(), ceil_div(heads.n_query + 2 * heads.n_kv, kWarps));
    AttentionWidths::dispatch(heads.dim, [&](auto dim) {
        launch(rope<dim()>, {blocks, kWarps * kWarp}, stream, args, frequencies);
    });
}

}  // namespace qn::cuda
