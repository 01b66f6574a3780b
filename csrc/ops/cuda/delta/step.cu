// One token of the delta net. A block keeps one value head's state in registers, and fetches it
// while the kernel before still runs; only the token's own inputs are read after the wait.
#include "ops/cuda/delta/net.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kLanesPerRow = 8;  // of the state: 128 contiguous bytes for each load
constexpr int kRowsPerThread = 2;

// One channel of the conv, with all that does not depend on the new token done ahead.
struct ConvChannel {
    float history[kConvHistory], newest_tap, partial_sum = 0;

    __device__ void load(const DeltaArgs& args, int seq, int channel) {
#pragma unroll
        for (int i = 0; i < kConvHistory; ++i) {
            const float* row = conv_history(args, seq, i);
            history[i] = row ? row[channel] : 0.f;
            partial_sum += history[i] * conv_tap(args.net, channel, i);
        }
        newest_tap = conv_tap(args.net, channel, kConvHistory);
    }

    __device__ void push(const DeltaArgs& args, int seq, int channel, float x) const {
#pragma unroll
        for (int i = 0; i < kConvHistory; ++i) {
            if (float* row = conv_history(args, seq, i)) {
                row[channel] = i + 1 < kConvHistory ? history[(i + 1) % kConvHistory] : x;
            }
        }
    }
};

template <int kDim>
__global__ void __launch_bounds__(4 * kDim, 2) step(const DeltaArgs args, unsigned* counters) {
    constexpr int kVectors = kDim / (4 * kLanesPerRow);
    // The block's quarters fetch q, k, v, and the gates with z.
    enum Part { kQuery, kKey, kValue, kGain };
    __shared__ __align__(16) float inputs[4][kDim], output[kDim];
    __shared__ float decay, beta;
    __shared__ bool is_last_reader;

    start_next_grid();
    const DeltaHeads& heads = args.heads;
    const int head = blockIdx.x, key_head = heads.key_head(head), seq = blockIdx.y;
    const int part = threadIdx.x / kDim, element = threadIdx.x % kDim;
    const int first_row = threadIdx.x / kLanesPerRow * kRowsPerThread;
    const int column = threadIdx.x % kLanesPerRow * 4;
    const int64_t head_offset = (int64_t(seq) * heads.n_value + head) * kDim;

    float* const rows = args.state + (head_offset + first_row) * kDim + column;
    float4 state[kRowsPerThread][kVectors];
#pragma unroll
    for (int i = 0; i < kRowsPerThread * kVectors; ++i) {
        state[i / kVectors][i % kVectors] = bit_cast<float4>(load_once(rows + 32 * i));
    }

    const int offset = (part < kValue ? key_head : head) * kDim + element;
    const int channel = part * heads.key_width() + offset;
    const Rows source = part == kQuery   ? args.q
                        : part == kKey   ? args.k
                        : part == kValue ? args.v
                                         : args.net.z;
    const Gating gating(args, head);
    ConvChannel conv;
    float norm_weight = 0;
    if (args.is_net) {
        if (part == kGain) {
            norm_weight = args.net.norm[element];
        } else {
            conv.load(args, seq, channel);
            inputs[part][element] = conv.partial_sum;
        }
        __syncthreads();  // the whole block has read the conv state
    }

    wait_for_inputs();
    const float x = source.data ? source[seq][offset] : 0.f;
    if (threadIdx.x == 4 * kDim - 1) {
        const Gates gates = gating.read(args, seq, head);
        decay = expf(gates.g), beta = gates.beta;
    }
    // A key head's conv state serves several blocks, so the last one to have read it updates it.
    unsigned n_earlier_readers = 0;
    if (threadIdx.x == 0 && args.is_net) {
        n_earlier_readers = atomicInc(&counters[seq * heads.n_key + key_head], heads.group() - 1);
    }
    float& input = inputs[part][element];
    input = !args.is_net    ? x
            : part == kGain ? silu(x) * norm_weight
                            : silu(input + x * conv.newest_tap);
    __syncthreads();

    float4 k[kVectors];
    float k_squared = 0, recalled[kRowsPerThread] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
        k[i] = at<float4>(&inputs[kKey][column + 32 * i]);
        k_squared = dot(k[i], k[i], k_squared);
#pragma unroll
        for (int r = 0; r < kRowsPerThread; ++r) recalled[r] = dot(state[r][i], k[i], recalled[r]);
    }
    k_squared = warp_sum<kLanesPerRow>(k_squared);
    const float k_scale = args.is_net ? rsqrtf(k_squared + args.net.eps) : 1.f;
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
        const float old_value = decay * k_scale * warp_sum<kLanesPerRow>(recalled[r]);
        const float change = beta * k_scale * (inputs[kValue][first_row + r] - old_value);
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            state[r][i] = state[r][i] * decay + k[i] * change;
            at<float4>(rows + r * kDim + 32 * i) = state[r][i];
        }
    }
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
            sum = dot(state[r][i], at<float4>(&inputs[kQuery][column + 32 * i]), sum);
        }
        sum = warp_sum<kLanesPerRow>(sum);
        if (column == 0) output[first_row + r] = sum;
    }
    if (threadIdx.x == 0) is_last_reader = int(n_earlier_readers) == heads.group() - 1;
    __syncthreads();

    if (args.is_net && (part == kValue || (part < kValue && is_last_reader))) {
        conv.push(args, seq, channel, x);
    }
    if (warp_index() != 4 * kDim / kWarp - 1) return;
    const int first = 4 * lane_index() % kDim;
    const float4 o = at<float4>(&output[first]);
    float4 y = o * args.scale;
    if (args.is_net) {
        const float q_scale =
            inverse_length<kDim>(at<float4>(&inputs[kQuery][first]), args.net.eps);
        y = gated_norm<kDim>(o, args.scale * q_scale, at<float4>(&inputs[kGain][first]),
                             args.net.eps);
    }
    if (4 * lane_index() < kDim) at<float4>(args.y + head_offset + first) = y;
}

}  // namespace

void delta_step(const DeltaArgs& args, unsigned* counters, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        launch(step<dim()>, {dim3(args.heads.n_value, args.n_seqs), 4 * dim()}, stream, args,
               counters);
    });
}

}  // namespace qn::cuda
