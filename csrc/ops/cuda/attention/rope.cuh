// The norm and RoPE of one head of one token, by a warp.
#pragma once

#include <cmath>

#include "ops/cuda/attention/q8.cuh"
#include "ops/rope_angles.h"

namespace qn::cuda {

// Pair i turns by position * ratio^i. At position 262,144 a float32 angle is off by a hundredth, so
// whole turns are removed in float64, with the few multiplications that consumer cards can afford.
struct Frequencies {
    explicit Frequencies(const AttentionHeads& heads)
        : stretch(heads), n_pairs(heads.rope_dim / 2) {
        for (int bit = 0; bit < kBits; ++bit)
            powers[bit] = std::pow(double(heads.rope_base), -2.0 * (1 << bit) / heads.rope_dim);
    }

    // The cosine and the sine, times the magnitude.
    __device__ float2 angle(int position, int pair) const {
        double turns = position * 0.15915494309189533577 * stretch(pair);  // 1 / (2 pi)
#pragma unroll
        for (int bit = 0; bit < kBits; ++bit) {
            if (pair >> bit & 1) turns *= powers[bit];
        }
        float sine, cosine;
        sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
        return make_float2(cosine * stretch.magnitude, sine * stretch.magnitude);
    }

    static constexpr int kBits = 7;
    RopeStretch stretch;
    int n_pairs;
    double powers[kBits];  // ratio^(2^bit)
};

// A lane has every 32nd element, which makes a Q8_0 block one element of each lane.
template <int kDim>
struct Head {
    static constexpr int kCount = kDim / kWarp;
    float x[kCount];

    template <bool kPastL1 = false>
    __device__ __forceinline__ static Head load(const float* from) {
        Head head;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            const float* const own = from + kWarp * i + lane_index();
            head.x[i] = kPastL1 ? load_relaxed(own) : *own;
        }
        return head;
    }

    __device__ __forceinline__ void store(float* to) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i) to[kWarp * i + lane_index()] = x[i];
    }

    __device__ __forceinline__ void store_f16(void* to, float factor = 1) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            static_cast<uint16_t*>(to)[kWarp * i + lane_index()] =
                uint16_t(pack_f16(x[i] * factor, 0));
        }
    }

    __device__ __forceinline__ void store_q8(void* to) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            Q8Block& block = static_cast<Q8Block*>(to)[i];
            // Magnitudes order as their bits do.
            const float scale =
                __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fabsf(x[i])))) / 127;
            block.codes[lane_index()] = int8_t(scale > 0 ? roundf(x[i] / scale) : 0.f);
            if (lane_index() == 0) block.scale = __float2half_rn(scale);
        }
    }
};

// That of one position. It needs no input, so it can be set up before the wait.
class Rotation {
public:
    __device__ __forceinline__ Rotation(const Frequencies& frequencies, int position)
        : frequencies_(frequencies),
          position_(position),
          first_angle_(frequencies.angle(position, lane_index())) {}

    // `row` is room for a head in shared memory.
    template <int kDim>
    __device__ __forceinline__ void norm_and_turn(Head<kDim>& head, const Head<kDim>& weights,
                                                  float eps, float* row) const {
        const int lane = lane_index(), n_pairs = frequencies_.n_pairs;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < head.kCount; ++i)
            squares += head.x[i] * head.x[i], head.x[i] *= weights.x[i];
        head.store(row);
        const float scale = rsqrtf(warp_sum(squares) / kDim + eps);
        __syncwarp();
#pragma unroll 1
        for (int pair = lane; pair < n_pairs; pair += kWarp) {
            const auto [cosine, sine] =
                pair == lane ? first_angle_ : frequencies_.angle(position_, pair);
            const float a = row[pair], b = row[pair + n_pairs];
            row[pair] = a * cosine - b * sine, row[pair + n_pairs] = a * sine + b * cosine;
        }
        __syncwarp();
        head = Head<kDim>::load(row);
#pragma unroll
        for (float& x : head.x) x *= scale;
    }

private:
    const Frequencies& frequencies_;
    const int position_;
    const float2 first_angle_;
};

}  // namespace qn::cuda
