// A pass of the delta net. Each finisher has a team of multipliers, with which it takes one part in
// each round.
// A head's parts lie in different blocks, so its norm is left to the pass that follows.
#pragma once

#include "ops/cuda/delta/token.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

inline constexpr int kTeamThreads = 2 * kDeltaDim;
static_assert(kPartRows == kWarp);

__device__ __forceinline__ int part_of(int round, int team) {
    return int(blockIdx.x + (round * kFinishers + team) * gridDim.x);
}

// This block's share of some floats that all will read.
__device__ __forceinline__ void prefetch_share(const float* data, int count) {
#pragma unroll 1
    for (int i = 32 * (blockIdx.x + lane_index() * gridDim.x); i < count;
         i += 32 * kWarp * gridDim.x)
        prefetch_l2(data + i);
}

// By one warp.
__device__ __forceinline__ void prefetch_delta_net(const DeltaArgs& args) {
    constexpr int kPartFloats = kPartRows * kDeltaDim;
#pragma unroll 1
    for (int part = blockIdx.x; part < args.heads.n_value * kHeadParts; part += gridDim.x) {
        const float* const rows = args.state + part * kPartFloats;
        if constexpr (kHasCopyEngine) {
            if (shared().has_bulk_copy) {
                if (lane_index() == 0) prefetch_bytes(rows, kPartFloats * sizeof(float));
                continue;
            }
        }
#pragma unroll
        for (int i = 0; i < kPartFloats; i += 16 * kWarp) prefetch_l2(rows + i + 16 * lane_index());
    }
    const DeltaNetArgs& net = args.net;
    prefetch_share(net.conv, net.n_taps * args.heads.channels());
    prefetch_share(net.conv_state, (net.n_taps - 1) * args.heads.channels());
    prefetch_share(net.norm, kDeltaDim);
    prefetch_share(net.a, args.heads.n_value);
    prefetch_share(net.dt, args.heads.n_value);
}

// By one warp: moves the token into this block's share of the conv's state.
__device__ __forceinline__ void push_conv(const DeltaArgs& args) {
    const int n_channels = args.heads.channels();
#pragma unroll 1
    for (int channel = 4 * (blockIdx.x * kWarp + lane_index()); channel < n_channels;
         channel += 4 * kWarp * gridDim.x) {
        const ConvState state(args, 0, channel);
        const float4 older = state.read<float4>(1), newer = state.read<float4>(2);
        const float4* const published = &at<float4>(args.q.data + shared().half + channel);
        const float4 x = await([&] { return load_relaxed(published); });
        state.write(0, older), state.write(1, newer), state.write(2, x);
    }
}

// The team's first half fetches an element of q and of v, and its second half of k and of z. `rank`
// counts the multipliers from the last, as the first ones will wait for the results.
__device__ __noinline__ inline void update_part(int pass, int round, int parity, Meetings meetings,
                                                int rank) {
    const Task& task = shared().tasks[pass];
    const DeltaArgs& args = shared().delta_nets[task.delta_net];
    const int team = unsigned(rank) * kWarp / kTeamThreads,
              thread = unsigned(rank) * kWarp % kTeamThreads + lane_index();
    if (!args.is_net || args.net.n_taps != kMaxConvTaps) __builtin_unreachable();
    const DeltaHeads& heads = args.heads;
    const int part = part_of(round, team), head = unsigned(part) / kHeadParts;
    if (team >= kFinishers || head >= heads.n_value)
        return meetings.inputs_ready(), meetings.terms_ready();

    StateRows<kDeltaDim, 1> state(args.state + part * kPartRows * kDeltaDim, thread);
    const int side = thread / kDeltaDim, element = thread % kDeltaDim, row = thread % kPartRows;
    const int qk_channel =
        side * heads.key_width() + shared().plans[parity].key_heads[team] * kDeltaDim + element;
    const int value = part * kPartRows + row, v_channel = 2 * heads.key_width() + value;
    ConvChannel qk_conv{{args, 0, qk_channel}}, v_conv{{args, 0, v_channel}};
    qk_conv.load(args.net, qk_channel), v_conv.load(args.net, v_channel);
    const float gain = args.net.norm[unsigned(value) % kDeltaDim];
    const Gating gating(args, head);

    struct Input {
        float qk, vz;
        Gates gates;
    };
    const int half = shared().half;
    const float *qk = args.q.data + half + qk_channel,
                *vz = (side ? args.net.z : args.v).data + half + value,
                *g = args.g.data + half + head, *beta = args.beta.data + half + head;
    const Input input = await([&] {
        return Input{load_relaxed(qk), load_relaxed(vz), {load_relaxed(g), load_relaxed(beta)}};
    });
    DeltaInputs& in = shared().delta_inputs[team];
    in.qk[side][element] = qk_conv.activate(input.qk);
    const float v = v_conv.activate(input.vz), z = silu(input.vz) * gain;
    if (element < kPartRows) in.v_gain[side][row] = side ? z : v;
    const Gates gates = gating.activate(args, input.gates);
    meetings.inputs_ready();

    state.update(args, in.qk, in.v_gain[0], gates,
                 [&](int index, float o) { shared().terms[team * kPartRows + index] = o; });
    meetings.terms_ready();
    state.store();
}

// Publishes the part's output times its gain, and after all outputs its sum of squares.
__device__ __forceinline__ void finish_part(const Task& task, int round, Meetings meetings,
                                            int team, int half) {
    const DeltaArgs& args = shared().delta_nets[task.delta_net];
    const int part = part_of(round, team), lane = lane_index();
    const bool exists = part < args.heads.n_value * kHeadParts;
    float* const output = opaque_pointer(task.published + half + part * kPartRows + lane);
    float* const squares =
        opaque_pointer(task.published + half + args.heads.value_width() + part * kPartRows);
    const float eps = args.net.eps, net_scale = args.scale;
    meetings.inputs_ready();

    const DeltaInputs& in = shared().delta_inputs[team];
    const float scale = net_scale * inverse_length<kDeltaDim>(at<float4>(&in.qk[0][4 * lane]), eps);
    const float gain = in.v_gain[1][lane];
    meetings.terms_ready();

    if (!exists) return;
    const float o = scale * shared().terms[team * kPartRows + lane];
    publish(output, o * gain);
    const float sum = warp_sum(o * o);
    if (lane == 0) publish(squares, sum);
}

}  // namespace qn::cuda::program
