// A lone token's conv and update, as one thread sees them.
#pragma once

#include "ops/cuda/delta/net.cuh"

namespace qn::cuda {

// One channel of the conv. Until it is loaded, it passes its input through.
struct ConvChannel {
    ConvState state;
    float history[kConvHistory] = {}, taps[kMaxConvTaps] = {0, 0, 0, 1};

    __device__ void load(const DeltaNetArgs& net, int channel) {
#pragma unroll
        for (int i = 0; i < kConvHistory; ++i) history[i] = state.read<float>(i);
        load_taps(taps, net, channel);
    }

    __device__ float old_terms() const {
        return history[0] * taps[0] + history[1] * taps[1] + history[2] * taps[2];
    }

    __device__ float activate(float x) const { return silu(old_terms() + x * taps[3]); }

    // In registers only.
    __device__ void shift(float x) {
        history[0] = history[1], history[1] = history[2], history[2] = x;
    }

    __device__ void push(float x) const {
        state.write(0, history[1]), state.write(1, history[2]), state.write(2, x);
    }
};

// A thread's part of kRows rows of S^T. Eight lanes share a row, so each access is 128 bytes long.
template <int kDim, int kRows>
class StateRows {
public:
    // `rows` are those of all threads, which are numbered from 0.
    __device__ StateRows(float* rows, int thread)
        : first_row_(thread / kLanes * kRows),
          column_(thread % kLanes * 4),
          memory_(rows + first_row_ * kDim + column_) {
#pragma unroll
        for (int i = 0; i < kRows * kVectors; ++i) {
            rows_[i / kVectors][i % kVectors] = bit_cast<float4>(load_once(memory_ + 32 * i));
        }
    }

    // One lane calls send(row, output) for each row. The output comes from the old state and q . k,
    // so that all sums are taken in one round.
    template <class Send>
    __device__ void update(const DeltaArgs& args, const float (&qk)[2][kDim], const float* v,
                           Gates gates, Send send) {
        float k_k = 0, q_k = 0, s_k[kRows] = {}, s_q[kRows] = {};
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            const float4 q = at<float4>(&qk[0][column_ + 32 * i]);
            k_[i] = at<float4>(&qk[1][column_ + 32 * i]);
            k_k = dot(k_[i], k_[i], k_k), q_k = dot(q, k_[i], q_k);
#pragma unroll
            for (int r = 0; r < kRows; ++r) {
                s_k[r] = dot(rows_[r][i], k_[i], s_k[r]), s_q[r] = dot(rows_[r][i], q, s_q[r]);
            }
        }
        k_k = warp_sum<kLanes>(k_k), q_k = warp_sum<kLanes>(q_k);
#pragma unroll
        for (int r = 0; r < kRows; ++r)
            s_k[r] = warp_sum<kLanes>(s_k[r]), s_q[r] = warp_sum<kLanes>(s_q[r]);
        decay_ = fast_exp(gates.g);
        const float k_scale = args.is_net ? rsqrtf(k_k + args.net.eps) : 1.f;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            const float error = v[first_row_ + r] - decay_ * k_scale * s_k[r];
            changes_[r] = gates.beta * k_scale * error;
            if (column_ == 0) send(first_row_ + r, decay_ * s_q[r] + changes_[r] * q_k);
        }
    }

    // Moves the rows in registers on by the last update().
    __device__ void advance() {
#pragma unroll
        for (int i = 0; i < kRows * kVectors; ++i) {
            float4& x = rows_[i / kVectors][i % kVectors];
            x = x * decay_ + k_[i % kVectors] * changes_[i / kVectors];
        }
    }

    __device__ void write() const {
#pragma unroll
        for (int i = 0; i < kRows * kVectors; ++i)
            at<float4>(memory_ + 32 * i) = rows_[i / kVectors][i % kVectors];
    }

    __device__ void store() { advance(), write(); }

private:
    static constexpr int kLanes = 8, kVectors = kDim / (4 * kLanes);

    int first_row_, column_;
    float* memory_;
    float4 rows_[kRows][kVectors], k_[kVectors];
    float decay_, changes_[kRows];
};

}  // namespace qn::cuda
