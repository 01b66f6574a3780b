// What lies below the candidates: each row's normaliser and, on request, a histogram of its tail.
#include "ops/cuda/launch.h"
#include "ops/cuda/sampling/slice.cuh"

namespace qn::cuda::sampling {
namespace {

constexpr int kBins = TailBin::kPerRow;
// A token this far below the floor is 1e-7 times as likely, so deeper ones can share a bin.
constexpr float kMaxDepth = 16, kMinDepth = 1e-6f;

__device__ __forceinline__ SliceTotals merge(const SliceTotals* slices, int n_slices) {
    float high = -FLT_MAX, low = INFINITY, mass = 0;
    for (int i = lane_index(); i < n_slices; i += kWarp) {
        high = fmaxf(high, slices[i].max);
        low = fminf(low, slices[i].min);
    }
    high = warp_max(high);
    for (int i = lane_index(); i < n_slices; i += kWarp)
        mass += slices[i].mass * fast_exp(slices[i].max - high);
    return {high, -warp_max(-low), warp_sum(mass)};
}

__device__ __forceinline__ Candidate worst_of(const Candidate* candidates, int count,
                                              Block& block) {
    uint32_t lowest = 0, last = 0;
    for (int i = int(threadIdx.x); i < count; i += kThreads)
        lowest = max(lowest, ~sort_key(candidates[i].logit));
    lowest = ~block.largest(lowest);
    for (int i = int(threadIdx.x); i < count; i += kThreads) {
        if (sort_key(candidates[i].logit) == lowest)
            last = max(last, uint32_t(candidates[i].token));
    }
    return {int32_t(block.largest(last)), from_sort_key(lowest)};
}

__global__ void __launch_bounds__(kThreads)
    tail_kernel(const Selection s, const SliceTotals* totals) {
    __shared__ Block::Posts posts;
    __shared__ uint32_t counts[kBins], masses[kBins], bests[kBins];
    const int row = int(blockIdx.x), slice = int(blockIdx.y), n_slices = int(gridDim.y);
    start_next_grid();
    wait_for_inputs();
    const DrawRequest request = s.requests[row];
    if (slice > 0 && request.coldness == 0) return;

    for (int b = int(threadIdx.x); b < kBins; b += kThreads) counts[b] = masses[b] = bests[b] = 0;
    Block block(posts);
    const SliceTotals all = merge(totals + row * n_slices, n_slices);
    const Candidate worst =
        worst_of(&at<Candidate>(s.y + s.layout.candidates(row)), s.layout.count, block);
    const float width = fminf(fmaxf(worst.logit - all.min, kMinDepth), kMaxDepth) / kBins;
    if (slice == 0 && threadIdx.x == 0)
        at<RowHeader>(s.y + s.layout.header(row)) = {all.max, all.mass, worst.logit, width};
    if (request.coldness == 0) return;

    const int first = slice * kSlice + int(threadIdx.x);
    float logits[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
        logits[i] = s.logits[row][min(first + i * kThreads, s.n_vocab - 1)];

    // Shared memory has atomics of 32 bits only, which is enough for a slice.
    const float per_width = 1 / width;
    uint32_t scores[kEach];
    int homes[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        const int token = first + i * kThreads;
        const float depth = worst.logit - logits[i];
        homes[i] = -1;
        if (token >= s.n_vocab || !(depth > 0 || (depth == 0 && token > worst.token))) continue;
        const int b = homes[i] = int(fminf(depth * per_width, kBins - 1));
        const float mass = fast_exp(float(b) * width - depth) / TailBin::kMassUnit;
        scores[i] = sort_key(gumbel(uniform_of(request.key, token)) - depth * request.coldness);
        atomicAdd(&counts[b], 1u);
        atomicAdd(&masses[b], uint32_t(__float2int_rn(mass)));
        atomicMax(&bests[b], scores[i]);
    }
    __syncthreads();

    using Word = unsigned long long;
    TailBin* bins = &at<TailBin>(s.y + s.layout.bins(row));
    for (int b = int(threadIdx.x); b < kBins; b += kThreads) {
        if (counts[b]) atomicAdd(&bins[b].tally, Word(counts[b]) << TailBin::kMassBits | masses[b]);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        if (homes[i] >= 0 && scores[i] == bests[homes[i]])
            atomicMax(&bins[homes[i]].best,
                      Word(scores[i]) << 32 | ~uint32_t(first + i * kThreads));
    }
}

}  // namespace

void launch_tail(const Selection& s, const SliceTotals* totals, void* stream) {
    const Grid grid{dim3(s.layout.n_rows, ceil_div(s.n_vocab, kSlice)), kThreads};
    launch(tail_kernel, grid, stream, s, totals);
}

}  // namespace qn::cuda::sampling
