// Moves the conv's states on, once the passes of the delta net have read them.
#pragma once

#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

// Where the parts that read a head of q, k or v publish their sums of squares, one for each lane.
__device__ __forceinline__ int reader_of(const DeltaHeads& heads, int head) {
    const int lane = lane_index(), key_head = head < heads.n_key ? head : head - heads.n_key;
    const int reader = key_head < heads.n_key
                           ? heads.value_head(key_head, min(lane / kHeadParts, heads.group() - 1))
                           : key_head - heads.n_key;
    return heads.value_width() + (reader * kHeadParts + lane % kHeadParts) * kPartRows;
}

// By one warp, for one head. A span's window is the old state followed by its inputs. A tentative
// span records all of that, and of any other the last rows become the state.
__device__ __forceinline__ void push_conv(const DeltaArgs& args, const DeltaSpan& span, int head) {
    const int channel = head * kDeltaDim + 4 * lane_index(), n_channels = args.heads.channels();
    const int start = shared().half + span.first_row * kTokenStride;
    const int n_dropped = span.records ? 0 : span.n_tokens;
    float* const state = span.states + args.conv_at + channel;
    float* const target = span.records ? span.records + args.record_at + channel : state;
    float4 old[kConvHistory] = {};
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) {
        if (i >= n_dropped) old[i] = at<float4>(state + i * n_channels);
    }

    struct Input {
        float4 rows[kShortSpan], squares;
    };
    const float *inputs = args.q.data + start + channel,
                *squares = args.y + start + reader_of(args.heads, head);
    const auto is_kept = [&](int t) { return t < span.n_tokens && kConvHistory + t >= n_dropped; };
    const Input input = await([&] {
        Input all{{}, {load_relaxed(squares), 0, 0, 0}};
#pragma unroll
        for (int t = 0; t < kShortSpan; ++t) {
            if (is_kept(t)) all.rows[t] = load_relaxed(&at<float4>(inputs + t * kTokenStride));
        }
        return all;
    });

    const auto put = [&](int i, float4 x) {
        at<float4>(target + (i - n_dropped) * n_channels) = x;
    };
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) {
        if (i >= n_dropped) put(i, old[i]);
    }
#pragma unroll
    for (int t = 0; t < kShortSpan; ++t) {
        if (is_kept(t)) put(kConvHistory + t, input.rows[t]);
    }
}

// By the multipliers, while the last pass's input is on its way.
__device__ __noinline__ inline void push_convs(int n_delta_nets, Meetings meetings, int warp) {
    const int rank = meetings.rank_from_last(warp), net = rank % kMaxDeltaNets;
    const int n_warps = meetings.n_multipliers() / kMaxDeltaNets;  // of each net
    if (net >= n_delta_nets || rank / kMaxDeltaNets >= n_warps) return;
    const DeltaArgs& args = shared().delta_nets[net];
    const int n_heads = args.heads.channels() / kDeltaDim;
#pragma unroll 1
    for (int i = blockIdx.x + rank / kMaxDeltaNets * gridDim.x; i < args.n_seqs * n_heads;
         i += n_warps * gridDim.x) {
        const int seq = quotient(i, n_heads);
        push_conv(args, DeltaSpan(args.spans[seq]), i - seq * n_heads);
    }
}

}  // namespace qn::cuda::program
