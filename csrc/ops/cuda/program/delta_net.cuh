// A pass of the delta net. Each finisher has a team of multipliers, with which it takes one part of
// one span's state in each round, and all of that span's tokens.
// A head's parts lie in different blocks, so its norm is left to the pass that follows.
#pragma once

#include "ops/cuda/delta/token.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

inline constexpr int kTeamThreads = 2 * kDeltaDim, kPartFloats = kPartRows * kDeltaDim;
static_assert(kPartRows == kWarp);

// The index-th of this block's parts.
__device__ __forceinline__ PartJob part_job(const DeltaArgs& args, int index) {
    const int n_parts = args.heads.n_value * kHeadParts, own = int(blockIdx.x + index * gridDim.x);
    const int seq = quotient(own, n_parts), part = own - seq * n_parts;
    if (seq >= args.n_seqs) return {};
    const DeltaSpan span = args.spans[seq];
    return {span.states + args.recurrent_at + part * kPartFloats,
            span.states + args.conv_at,
            span.records ? span.records + args.record_at : nullptr,
            part,
            args.heads.key_head(part / kHeadParts),
            span.first_row,
            span.n_tokens,
            0,
            0};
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
#pragma unroll 1
    for (int index = 0; const float* const rows = part_job(args, index).state; ++index)
        prefetch_by_warp(rows, kPartFloats * sizeof(float));
#pragma unroll 1
    for (int seq = 0; seq < args.n_seqs; ++seq)
        prefetch_share(args.spans[seq].states + args.conv_at, kConvHistory * args.heads.channels());
    const DeltaNetArgs& net = args.net;
    prefetch_share(net.conv, kMaxConvTaps * args.heads.channels());
    prefetch_share(net.norm, kDeltaDim);
    prefetch_share(net.a, args.heads.n_value);
    prefetch_share(net.dt, args.heads.n_value);
}

// A thread convolves an element of q or of k for all tokens, and warp t fetches the rest of token
// t. Spans have up to kTokens, and are tentative only if that is more than one.
template <int kTokens>
__device__ __noinline__ inline void update_part(int pass, int parity, Meetings meetings, int warp) {
    static_assert(kTokens * kWarp <= kTeamThreads);
    const DeltaArgs& args = shared().delta_nets[shared().tasks[pass].delta_net];
    const unsigned rank = meetings.rank_from_last(warp);
    const int team = rank * kWarp / kTeamThreads, own = rank % (kTeamThreads / kWarp);
    if (!args.is_net || args.net.n_taps != kMaxConvTaps) __builtin_unreachable();
    const PartJob& job = shared().plans[parity].parts[min(team, kFinishers - 1)];
    if (team >= kFinishers || job.n_tokens == 0)
        return meetings.inputs_ready(), meetings.terms_ready();

    const int lane = lane_index(), thread = own * kWarp + lane;
    StateRows<kDeltaDim, 1> state(job.state, thread);
    const DeltaHeads& heads = args.heads;
    const int n_tokens = kTokens > 1 ? job.n_tokens : 1, head = unsigned(job.part) / kHeadParts;
    const int token = kTokens > 1 ? min(own, n_tokens - 1) : 0;
    const int side = thread / kDeltaDim, element = thread % kDeltaDim;
    const int qk_channel = side * heads.key_width() + job.key_head * kDeltaDim + element;
    const int value = job.part * kPartRows + lane, v_channel = 2 * heads.key_width() + value;
    ConvChannel qk_conv{{args, job.conv_state + qk_channel}},
        v_conv{{args, job.conv_state + v_channel}};
    qk_conv.load(args.net, qk_channel), v_conv.load(args.net, v_channel);
    const float gain = args.net.norm[unsigned(value) % kDeltaDim];
    const Gating gating(args, head);

    constexpr int kReach = kTokens > 1 ? kMaxConvTaps : 1;  // of the conv, within the span
    struct Input {
        float qk[kTokens], v[kReach], z;
        Gates gates;
    };
    const int first = shared().half + job.first_row * kTokenStride,
              mine = first + token * kTokenStride;
    const float *qk = args.q.data + first + qk_channel, *v = args.v.data + mine + value,
                *z = args.net.z.data + mine + value, *g = args.g.data + mine + head,
                *beta = args.beta.data + mine + head;
    const Input input = await([&] {
        Input all{{}, {}, load_relaxed(z), {load_relaxed(g), load_relaxed(beta)}};
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
            if (t < n_tokens) all.qk[t] = load_relaxed(qk + t * kTokenStride);
            if (t < kReach && t <= token) all.v[t] = load_relaxed(v - t * kTokenStride);
        }
        return all;
    });

    DeltaInputs* const in = &at<DeltaInputs>(shared(job.inputs));
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
        if (t < n_tokens) in[t].qk[side][element] = qk_conv.activate(input.qk[t]);
        qk_conv.shift(input.qk[t]);
    }
    if (own < n_tokens) {
#pragma unroll
        for (int back = kReach - 1; back > 0; --back) {
            if (back <= token) v_conv.shift(input.v[back]);
        }
        in[token].v[lane] = v_conv.activate(input.v[0]);
        in[token].gain[lane] = silu(input.z) * gain;
        const Gates gates = gating.activate(args, input.gates);
        if (lane == 0) in[token].gates = gates;
    }
    float* const outputs = term_at(job.outputs);
    const bool is_tentative = kTokens > 1 && job.record;
    meetings.inputs_ready();

#pragma unroll 1
    for (int t = 0;; state.advance()) {
        state.update(args, in[t].qk, in[t].v, in[t].gates,
                     [&](int index, float o) { outputs[t * kPartRows + index] = o; });
        if (++t == n_tokens) break;
    }
    meetings.terms_ready();
    if (!is_tentative) state.store();
}

// A tentative span's unit keys, values and gates.
__device__ __forceinline__ void record_operands(const DeltaArgs& args, const PartJob& job) {
    const DeltaHeads& heads = args.heads;
    const DeltaLayout layout = args.layout();
    const DeltaInputs* const in = &at<DeltaInputs>(shared(job.inputs));
    const int lane = lane_index();
    const bool records_keys = job.part == kHeadParts * heads.value_head(job.key_head, 0);
    float *const keys = job.record + layout.keys() + job.key_head * kDeltaDim + 4 * lane,
                 *const values = job.record + layout.values() + job.part * kPartRows + lane;
    if (lane < job.n_tokens && job.part % kHeadParts == 0) {
        const int index = lane * heads.n_value + job.part / kHeadParts;
        job.record[layout.gs() + index] = in[lane].gates.g;
        job.record[layout.betas() + index] = in[lane].gates.beta;
    }
#pragma unroll 2
    for (int t = 0; t < job.n_tokens; ++t) {
        values[t * heads.value_width()] = in[t].v[lane];
        const float4 k = at<float4>(&in[t].qk[1][4 * lane]);
        const float4 unit = k * inverse_length<kDeltaDim>(k, args.net.eps);
        if (records_keys) at<float4>(keys + t * heads.key_width()) = unit;
    }
}

// Publishes the part's outputs times their gains, and after all outputs their sum of squares.
template <int kTokens>
__device__ __forceinline__ void finish_part(const Task& task, int parity, Meetings meetings,
                                            int team, int half) {
    const DeltaArgs& args = shared().delta_nets[task.delta_net];
    const PartJob job = shared().plans[parity].parts[team];
    const int lane = lane_index(), n_tokens = job.n_tokens;
    float* const first =
        task.published + half + job.first_row * kTokenStride + job.part * kPartRows;
    float *const output = opaque_pointer(first + lane), *const squares = opaque_pointer(
                                                            first + args.heads.value_width());
    const DeltaInputs* const in = &at<DeltaInputs>(shared(job.inputs));
    const float* const outputs = term_at(job.outputs + lane);
    const float eps = args.net.eps, net_scale = args.scale;
    meetings.inputs_ready();

    // Without branches, so that the tokens' latencies overlap.
    float scales[kTokens], gains[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
        const float4 q = t < n_tokens ? at<float4>(&in[t].qk[0][4 * lane]) : float4{};
        scales[t] = net_scale * inverse_length<kDeltaDim>(q, eps);
        gains[t] = t < n_tokens ? in[t].gain[lane] : 0;
    }
    if (kTokens > 1 && job.record) record_operands(args, job);
    meetings.terms_ready();

    float sums[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
        const float o = t < n_tokens ? scales[t] * outputs[t * kPartRows] : 0;
        if (t < n_tokens) publish(output + t * kTokenStride, o * gains[t]);
        sums[t] = o * o;
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) sums[t] = warp_sum(sums[t]);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
        if (t < n_tokens && lane == 0) publish(squares + t * kTokenStride, sums[t]);
    }
}

}  // namespace qn::cuda::program
