// A few tokens of each sequence, in the recurrent form. A block keeps one value head's state in
// registers throughout, so the state is read once and, for a tentative span, never written.
#include "ops/cuda/delta/token.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

template <int kDim>
struct Shared {
    alignas(16) float qk[kShortSpan][2][kDim], v_gain[kShortSpan][2][kDim],
        output[kShortSpan][kDim];
    Gates gates[kShortSpan];
    bool is_last_reader;
};

// Convolves one channel of all the tokens, and copies its old state and its inputs to `window`
// unless that is null.
template <int kStride>
__device__ __forceinline__ void convolve(ConvChannel& conv, const float (&x)[kShortSpan],
                                         int n_tokens, float* out, float* window,
                                         const DeltaLayout& layout) {
    const int n_channels = layout.heads.channels(), n_missing = kMaxConvTaps - layout.n_taps;
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) {
        if (window && i >= n_missing) window[(i - n_missing) * n_channels] = conv.history[i];
    }
#pragma unroll
    for (int t = 0; t < kShortSpan; ++t) {
        if (t >= n_tokens) break;
        out[t * kStride] = conv.activate(x[t]);
        conv.shift(x[t]);
        if (window) window[(layout.n_taps - 1 + t) * n_channels] = x[t];
    }
}

__device__ __forceinline__ void store_history(const ConvChannel& conv) {
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) conv.state.write(i, conv.history[i]);
}

template <int kDim>
__global__ void __launch_bounds__(2 * kDim, 1)
    short_spans(const DeltaArgs all, unsigned* counters) {
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    start_next_grid();
    const int head = blockIdx.x, seq = blockIdx.y;
    const DeltaSpan span = all.spans[seq];
    const DeltaArgs args = all.of_sequence(seq);
    const DeltaHeads& heads = args.heads;
    const DeltaLayout layout = args.layout();
    const int key_head = heads.key_head(head), n_tokens = span.n_tokens;
    float* const record = span.records ? span.records + args.record_at : nullptr;
    const bool records_keys = record && head == heads.value_head(key_head, 0);
    StateRows<kDim, 4> state(args.state + head * kDim * kDim, int(threadIdx.x));

    // The block's first half fetches an element of q and of v, and its second half of k and of z.
    const int half = threadIdx.x / kDim, element = threadIdx.x % kDim;
    const int key_offset = key_head * kDim + element, value_offset = head * kDim + element;
    const int qk_channel = half * heads.key_width() + key_offset,
              v_channel = 2 * heads.key_width() + value_offset;
    ConvChannel qk_conv{{args, 0, qk_channel}}, v_conv{{args, 0, v_channel}};
    qk_conv.load(args.net, qk_channel);
    if (!half) v_conv.load(args.net, v_channel);
    const float gain = args.net.norm[element];
    const Gating gating(args, head);

    wait_for_inputs();
    float qk[kShortSpan], vz[kShortSpan];
#pragma unroll
    for (int t = 0; t < kShortSpan; ++t) {
        const int row = span.first_row + min(t, n_tokens - 1);
        qk[t] = (half ? args.k : args.q)[row][key_offset];
        vz[t] = (half ? args.net.z : args.v)[row][value_offset];
    }
    if (int(threadIdx.x) < n_tokens)
        shared.gates[threadIdx.x] =
            gating.activate(args, gating.read(args, span.first_row + threadIdx.x));
    convolve<2 * kDim>(qk_conv, qk, n_tokens, &shared.qk[0][half][element],
                       records_keys ? record + qk_channel : nullptr, layout);
    if (half) {
#pragma unroll
        for (int t = 0; t < kShortSpan; ++t) shared.v_gain[t][1][element] = silu(vz[t]) * gain;
    } else {
        convolve<2 * kDim>(v_conv, vz, n_tokens, &shared.v_gain[0][0][element],
                           record ? record + v_channel : nullptr, layout);
    }
    __syncthreads();

    // A key head's conv state serves several blocks, so the last one to have read it updates it.
    const unsigned n_other_readers = heads.group() - 1;
    unsigned n_earlier_readers = 0;
    if (!record && threadIdx.x == 0)
        n_earlier_readers = atomicInc(&counters[seq * heads.n_key + key_head], n_other_readers);
#pragma unroll 1
    for (int t = 0; t < n_tokens; ++t) {
        state.update(args, shared.qk[t], shared.v_gain[t][0], shared.gates[t],
                     [&](int row, float o) { shared.output[t][row] = o; });
        state.advance();
    }
    if (!record) state.write();
    if (threadIdx.x == 0) shared.is_last_reader = n_earlier_readers == n_other_readers;
    __syncthreads();

    const int first = 4 * lane_index() % kDim;
    for (int t = warp_index(); t < n_tokens; t += 2 * kDim / kWarp) {
        const float4 k = at<float4>(&shared.qk[t][1][first]);
        const float q_scale =
            inverse_length<kDim>(at<float4>(&shared.qk[t][0][first]), args.net.eps);
        const float k_scale = inverse_length<kDim>(k, args.net.eps);
        const float4 y =
            gated_norm<kDim>(at<float4>(&shared.output[t][first]), args.scale * q_scale,
                             at<float4>(&shared.v_gain[t][1][first]), args.net.eps);
        if (4 * lane_index() >= kDim) continue;
        at<float4>(args.y + (int64_t(span.first_row + t) * heads.n_value + head) * kDim + first) =
            y;
        if (!record) continue;
        const int i = t * heads.n_value + head;
        at<float4>(record + layout.values() + i * kDim + first) =
            at<float4>(&shared.v_gain[t][0][first]);
        if (records_keys)
            at<float4>(record + layout.keys() + (t * heads.n_key + key_head) * kDim + first) =
                k * k_scale;
        if (first == 0)
            record[layout.gs() + i] = shared.gates[t].g,
                                 record[layout.betas() + i] = shared.gates[t].beta;
    }
    if (!record && !half) store_history(v_conv);
    if (!record && shared.is_last_reader) store_history(qk_conv);
}

}  // namespace

void delta_short_spans(const DeltaArgs& args, unsigned* counters, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        const Grid grid{dim3(args.heads.n_value, args.n_seqs), 2 * dim(), sizeof(Shared<dim()>)};
        launch(short_spans<dim()>, grid, stream, args, counters);
    });
}

}  // namespace qn::cuda
