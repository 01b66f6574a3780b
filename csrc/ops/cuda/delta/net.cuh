// The parts of the net around the rule, which the step and the chunks share.
#pragma once

#include "ops/cuda/delta/delta.h"
#include "ops/cuda/float4.cuh"

namespace qn::cuda {

// A shorter conv runs as one of kMaxConvTaps whose oldest taps are zero.
inline constexpr int kConvHistory = kMaxConvTaps - 1;

__device__ __forceinline__ void load_taps(float (&taps)[kMaxConvTaps], const DeltaNetArgs& net,
                                          int channel) {
    const float* const stored = net.conv + channel * net.n_taps;
    if (net.n_taps == 4) {
        const float4 all = at<float4>(stored);
        taps[0] = all.x, taps[1] = all.y, taps[2] = all.z, taps[3] = all.w;
        return;
    }
#pragma unroll
    for (int i = 0; i < kMaxConvTaps; ++i) {
        const int tap = i - (kMaxConvTaps - net.n_taps);
        taps[i] = tap >= 0 ? stored[tap] : 0.f;
    }
}

// A sequence's conv state as kConvHistory rows, of which a shorter conv lacks the first.
class ConvState {
public:
    __device__ ConvState(const DeltaArgs& args, int seq, int channel)
        : ConvState(args, args.net.conv_state + seq * args.layout().conv_size() + channel) {}

    // `oldest` is the channel's place in the first row that is stored.
    __device__ ConvState(const DeltaArgs& args, float* oldest)
        : first_row_(kMaxConvTaps - args.net.n_taps),
          stride_(args.heads.channels()),
          data_(oldest) {}

    template <class T>
    __device__ T read(int row) const {
        return row >= first_row_ ? at<T>(data_ + (row - first_row_) * stride_) : T{};
    }

    template <class T>
    __device__ void write(int row, T x) const {
        if (row >= first_row_) at<T>(data_ + (row - first_row_) * stride_) = x;
    }

private:
    int first_row_, stride_;
    float* data_;
};

struct Gates {
    float g, beta;
};

// Without log1pf's branches, so that it interleaves with other work.
__device__ __forceinline__ float softplus(float x) {
    // log(1 + e) = 2 atanh(s), and s <= 1/3 makes seven terms of the series enough.
    const float e = fast_exp(-fabsf(x)), s = e * fast_reciprocal(2 + e);
    float series = 0;
#pragma unroll
    for (int n = 13; n > 0; n -= 2) series = series * (s * s) + 2.f / n;
    return fmaxf(x, 0.f) + s * series;
}

// Turns a head's two projections into its gates.
class Gating {
public:
    __device__ Gating(const DeltaArgs& args, int head)
        : head_(head),
          a_(args.is_net ? args.net.a[head] : 0),
          dt_(args.is_net ? args.net.dt[head] : 0) {}

    __device__ Gates read(const DeltaArgs& args, int64_t token) const {
        return {args.g[token][head_], args.beta[token][head_]};
    }

    __device__ Gates activate(const DeltaArgs& args, Gates raw) const {
        const Gates gates{a_ * softplus(raw.g + dt_), sigmoid(raw.beta)};
        return args.is_net ? gates : raw;
    }

private:
    int head_;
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
