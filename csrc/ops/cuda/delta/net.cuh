// The parts of the net around the rule, which the step and the chunks share.
#pragma once

#include "ops/cuda/delta/delta.h"
#include "ops/cuda/float4.cuh"

namespace qn::cuda {

// A shorter conv runs as one of kMaxConvTaps whose oldest taps are zero.
inline constexpr int kConvHistory = kMaxConvTaps - 1;

__device__ __forceinline__ float conv_tap(const DeltaNetArgs& net, int channel, int tap) {
    const int stored = tap - (kMaxConvTaps - net.n_taps);
    return stored >= 0 ? net.conv[channel * net.n_taps + stored] : 0.f;
}

// The conv state's row i of kConvHistory, or null if the conv is too short to have it.
__device__ __forceinline__ float* conv_history(const DeltaArgs& args, int seq, int i) {
    const int stored = i - (kMaxConvTaps - args.net.n_taps);
    const int64_t row = int64_t(seq) * (args.net.n_taps - 1) + stored;
    return stored >= 0 ? args.net.conv_state + row * args.heads.channels() : nullptr;
}

struct Gates {
    float g, beta;
};

// Turns a head's two projections into its gates.
class Gating {
public:
    __device__ Gating(const DeltaArgs& args, int head)
        : a_(args.is_net ? args.net.a[head] : 0), dt_(args.is_net ? args.net.dt[head] : 0) {}

    __device__ Gates read(const DeltaArgs& args, int64_t token, int head) const {
        const Gates raw{args.g[token][head], args.beta[token][head]};
        if (!args.is_net) return raw;
        const float x = raw.g + dt_;
        return {a_ * (fmaxf(x, 0.f) + log1pf(fast_exp(-fabsf(x)))), sigmoid(raw.beta)};
    }

private:
    float a_, dt_;
};

// In these two, kDim / 4 neighbouring lanes hold a head.

template <int kDim>
__device__ __forceinline__ float inverse_length(float4 x, float eps) {
    return rsqrtf(warp_sum<kDim / 4>(dot(x, x)) + eps);
}

// rmsnorm(scale o) * gain
template <int kDim>
__device__ __forceinline__ float4 gated_norm(float4 o, float scale, float4 gain, float eps) {
    const float mean_square = warp_sum<kDim / 4>(dot(o, o)) * (scale * scale / kDim);
    return o * gain * (scale * rsqrtf(mean_square + eps));
}

}  // namespace qn::cuda
