// One token of the delta net. A team of blocks keeps one value head's state in registers, and
// fetches it while the kernel before still runs; only the token's own inputs are read after the
// wait.
//
// A Team has kSize blocks and lives in shared memory. After join(), which is a barrier of the team,
// any block may send() floats to the first, which has them after receive() or, if it is alone,
// after
// __syncthreads().
#pragma once

#include "ops/cuda/delta/net.cuh"
#include "ops/cuda/launch.h"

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

    __device__ void push(float x) const {
        state.write(0, history[1]), state.write(1, history[2]), state.write(2, x);
    }
};

template <int kDim, class Team>
struct StepShared {
    alignas(16) float qk[2][kDim], v_gain[2][kDim], output[kDim];
    Team team;
    bool is_last_reader;
};

// A thread's part of a few rows of S^T. Eight lanes share a row, so each access is 128 bytes long.
template <int kDim, class Team>
class StateRows {
public:
    __device__ StateRows(float* head, int rank)
        : first_row_(rank * (kDim / Team::kSize) + threadIdx.x / kLanes * kRows),
          column_(threadIdx.x % kLanes * 4),
          memory_(head + first_row_ * kDim + column_) {
#pragma unroll
        for (int i = 0; i < kRows * kVectors; ++i) {
            rows_[i / kVectors][i % kVectors] = bit_cast<float4>(load_once(memory_ + 32 * i));
        }
    }

    // The output comes from the old state and q . k, so that all sums are taken in one round.
    __device__ void update(const DeltaArgs& args, StepShared<kDim, Team>& shared, Gates gates) {
        float4 k[kVectors];
        float k_k = 0, q_k = 0, s_k[kRows] = {}, s_q[kRows] = {};
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            const float4 q = at<float4>(&shared.qk[0][column_ + 32 * i]);
            k[i] = at<float4>(&shared.qk[1][column_ + 32 * i]);
            k_k = dot(k[i], k[i], k_k), q_k = dot(q, k[i], q_k);
#pragma unroll
            for (int r = 0; r < kRows; ++r) {
                s_k[r] = dot(rows_[r][i], k[i], s_k[r]), s_q[r] = dot(rows_[r][i], q, s_q[r]);
            }
        }
        k_k = warp_sum<kLanes>(k_k), q_k = warp_sum<kLanes>(q_k);
#pragma unroll
        for (int r = 0; r < kRows; ++r)
            s_k[r] = warp_sum<kLanes>(s_k[r]), s_q[r] = warp_sum<kLanes>(s_q[r]);
        const float decay = fast_exp(gates.g),
                    k_scale = args.is_net ? rsqrtf(k_k + args.net.eps) : 1.f;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
            const float error = shared.v_gain[0][first_row_ + r] - decay * k_scale * s_k[r];
            const float change = gates.beta * k_scale * error;
            if (column_ == 0)
                shared.team.send(&shared.output[first_row_ + r], decay * s_q[r] + change * q_k);
#pragma unroll
            for (int i = 0; i < kVectors; ++i) {
                at<float4>(memory_ + r * kDim + 32 * i) = rows_[r][i] * decay + k[i] * change;
            }
        }
    }

private:
    static constexpr int kLanes = 8, kVectors = kDim / (4 * kLanes), kRows = 4 / Team::kSize;

    int first_row_, column_;
    float* memory_;
    float4 rows_[kRows][kVectors];
};

template <int kDim, class Team>
__global__ void __launch_bounds__(2 * kDim, 2)
    step(const DeltaArgs args, unsigned* counters, unsigned n_other_readers) {
    auto& shared = *dynamic_shared<StepShared<kDim, Team>>();
    start_next_grid();
    const DeltaHeads& heads = args.heads;
    const int rank = blockIdx.x % Team::kSize, head = blockIdx.x / Team::kSize, seq = blockIdx.y;
    const int key_head = heads.key_head(head);
    const int64_t head_offset = (int64_t(seq) * heads.n_value + head) * kDim;
    StateRows<kDim, Team> state(args.state + head_offset * kDim, rank);

    // The block's first half fetches an element of q and of v, and its second half of k and of z.
    const int half = threadIdx.x / kDim, element = threadIdx.x % kDim;
    const int key_offset = key_head * kDim + element, value_offset = head * kDim + element;
    const float* const qk_source = (half ? args.k : args.q)[seq] + key_offset;
    const float* const vz_source = (half && args.is_net ? args.net.z : args.v)[seq] + value_offset;
    const int qk_channel = half * heads.key_width() + key_offset,
              v_channel = 2 * heads.key_width() + value_offset;
    const Gating gating(args, head);
    ConvChannel qk_conv{{args, seq, qk_channel}}, vz_conv{{args, seq, v_channel}};
    float gain = 1;
    if (args.is_net) {
        if (half) gain = args.net.norm[element];
        if (!half) vz_conv.load(args.net, v_channel);
        qk_conv.load(args.net, qk_channel);
        // Storing what depends on the conv state holds the barrier until that has really been read.
        shared.qk[half][element] = qk_conv.old_terms() + vz_conv.old_terms();
    }
    shared.team.join(kDim);

    // A key head's conv state serves several teams, so the last one to have read it updates it.
    const bool keeps_conv = args.is_net && rank == Team::kSize - 1;
    unsigned n_earlier_readers = 0;
    wait_for_inputs();
    if (keeps_conv && threadIdx.x == 0) {
        n_earlier_readers = atomicInc(&counters[seq * heads.n_key + key_head], n_other_readers);
    }
    const float qk = *qk_source, vz = *vz_source;
    const Gates raw_gates = gating.read(args, seq);
    shared.qk[half][element] = args.is_net ? qk_conv.activate(qk) : qk;
    shared.v_gain[half][element] = args.is_net ? vz_conv.activate(vz) * gain : vz;
    __syncthreads();
    state.update(args, shared, gating.activate(args, raw_gates));

    if (rank == Team::kSize - 1) {
        if (threadIdx.x == 0) shared.is_last_reader = n_earlier_readers == n_other_readers;
        __syncthreads();
    }
    if (rank == 0 && warp_index() == 2 * kDim / kWarp - 1) {
        const int first = 4 * lane_index() % kDim;
        const float q_scale = inverse_length<kDim>(at<float4>(&shared.qk[0][first]), args.net.eps);
        shared.team.receive();
        const float4 o = at<float4>(&shared.output[first]);
        const float4 y = gated_norm<kDim>(o, args.scale * q_scale,
                                          at<float4>(&shared.v_gain[1][first]), args.net.eps);
        if (4 * lane_index() < kDim)
            at<float4>(args.y + head_offset + first) = args.is_net ? y : o * args.scale;
    }
    if (keeps_conv && !half) vz_conv.push(vz);
    if (keeps_conv && shared.is_last_reader) qk_conv.push(qk);
}

template <class Team>
void launch_step(const DeltaArgs& args, unsigned* counters, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        const Grid grid{dim3(args.heads.n_value * Team::kSize, args.n_seqs), 2 * dim(),
                        sizeof(StepShared<dim(), Team>), Team::kSize};
        launch(step<dim(), Team>, grid, stream, args, counters, unsigned(args.heads.group() - 1));
    });
}

// For compute capability 9.0 alone.
inline constexpr int kStepCluster = 4;
void delta_step_hopper(const DeltaArgs& args, unsigned* counters, void* stream);

}  // namespace qn::cuda
