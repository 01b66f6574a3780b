// Joins the splits of a context in a fixed order, and applies the output gate.
#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/attention/softmax.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 9;  // splits whose loads one thread has in flight

// `n_ways` lanes share the splits of four elements, so that a decode's many need one round of
// loads.
__global__ void __launch_bounds__(kThreads)
    merge(const AttentionArgs args, const Splits splits, int n_ways) {
    start_next_grid();
    const int dim = args.heads.dim, width = args.heads.n_query * dim, token = blockIdx.x;
    const int lanes_per_way = kWarp / n_ways, way = lane_index() / lanes_per_way;
    const int warp = blockIdx.y * (kThreads / kWarp) + warp_index();
    const int wanted = 4 * (warp * lanes_per_way + lane_index() % lanes_per_way);
    const int head = wanted % width / dim, column = wanted % dim;
    const int64_t row = int64_t(token) * args.heads.n_query + head;
    wait_for_inputs();

    const float4 gate = at<float4>(args.gate(token, head) + column);
    float largest = kNoScore, sum = 0;
    float4 o = {};
    const auto raise_to = [&](float top) {
        const float shrink = fast_exp2(largest - top);
        o = o * shrink, sum *= shrink, largest = top;
    };
    for (int first = way; first < splits.count; first += kBatch * n_ways) {
        float log_sums[kBatch], top = largest;
        float4 outputs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            const int split = first + i * n_ways;
            const int64_t partial = split * args.n_rows() + row;
            log_sums[i] = split < splits.count ? splits.log_sums[partial] : -INFINITY;
            outputs[i] = split < splits.count ? at<float4>(splits.outputs + partial * dim + column)
                                              : float4{};
            top = fmaxf(top, log_sums[i]);
        }
        raise_to(top);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            const float weight = fast_exp2(log_sums[i] - top);
            o = o + outputs[i] * weight, sum += weight;
        }
    }
    for (int step = lanes_per_way; step < kWarp; step *= 2) {
        const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, step); };
        raise_to(fmaxf(largest, other(largest)));
        o = o + float4{other(o.x), other(o.y), other(o.z), other(o.w)}, sum += other(sum);
    }
    if (way == 0 && wanted < width)
        at<float4>(args.y + row * dim + column) = o * sigmoid(gate) * inverse_sum(sum);
}

}  // namespace

void merge_splits(const AttentionArgs& args, const Splits& splits, void* stream) {
    int n_ways = 1;
    // With more than 16, a load would be less than a 32-byte sector.
    while (n_ways < 16 && n_ways * kBatch < splits.count) n_ways *= 2;
    const int n_threads = args.heads.n_query * args.heads.dim / 4 * n_ways;
    launch(merge, {dim3(args.size(), ceil_div(n_threads, kThreads)), kThreads}, stream, args,
           splits, n_ways);
}

}  // namespace qn::cuda
