// The largest logits, by a knockout: each block keeps the best of its slice, in their order, and
// the winners meet again until one block holds them all.
#include <algorithm>

#include "ops/cuda/launch.h"
#include "ops/cuda/sampling/slice.cuh"

namespace qn::cuda {
namespace {

using namespace sampling;
static_assert(Candidates::kMaxCount <= kSlice / 2, "every round must shrink the field");

struct Round {
    const Candidate* field;  // null in the first round, which takes the logits
    int size, count;
    Candidate* winners;
    int64_t winners_stride;

    constexpr int n_winners() const {
        return size / kSlice * count + std::min(size % kSlice, count);
    }
};

// Absent logits have the key 0.
__device__ __forceinline__ SliceTotals totals_of(const uint32_t (&keys)[kEach], uint32_t best,
                                                 Block& block) {
    const float high = fmaxf(from_sort_key(best), -FLT_MAX);
    uint32_t lowest = 0;
    float mass = 0;
#pragma unroll
    for (uint32_t key : keys) {
        if (!key) continue;
        lowest = max(lowest, ~key);
        mass += fast_exp(from_sort_key(key) - high);
    }
    return {high, from_sort_key(~block.largest(lowest)), block.sum(mass)};
}

__global__ void __launch_bounds__(kThreads)
    candidates_kernel(const Selection s, const Round r, SliceTotals* totals) {
    __shared__ Block::Posts posts;
    const int row = int(blockIdx.x), slice = int(blockIdx.y), lane = lane_index();
    const int first = slice * kSlice + int(threadIdx.x) * kEach;
    const int count = min(r.count, r.size - slice * kSlice);
    const Candidate* field = r.field + int64_t(row) * r.size;
    start_next_grid();
    wait_for_inputs();

    uint32_t keys[kEach], best = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        const int j = min(first + i, r.size - 1);
        const float logit = *(r.field ? &field[j].logit : s.logits[row] + j);
        keys[i] = first + i < r.size ? sort_key(logit + 0.f) : 0;  // -0 ties with 0
        best = max(best, keys[i]);
    }
    Block block(posts);
    best = block.largest(best);

    if (!r.field) {
        const SliceTotals mine = totals_of(keys, best, block);
        if (threadIdx.x == 0) totals[row * gridDim.y + slice] = mine;
        TailBin* bins = &at<TailBin>(s.y + s.layout.bins(row));
        for (int b = int(threadIdx.x); slice == 0 && b < TailBin::kPerRow; b += kThreads)
            bins[b] = {};
    }

    const auto count_mine = [&](auto passes) {
        uint32_t n = 0;
#pragma unroll
        for (uint32_t key : keys) n += passes(key);
        return n;
    };

    // Find, bit by bit, a bar that `count` keys reach, or more only if they tie with it.
    uint32_t bar = count == 1 ? best : 0;
    for (uint32_t bit = 1u << 31; count > 1 && bit; bit /= 2) {
        if ((bar | bit) > best) continue;
        const int n = block.sum(count_mine([&](uint32_t key) { return key >= (bar | bit); }));
        if (n >= count) bar |= bit;
        if (n == count) break;
    }

    // One prefix sum counts both the keys above the bar and, in its upper half, those on it.
    const uint32_t mine = count_mine([&](uint32_t key) {
        return key > bar ? 1u : key == bar ? 1u << 16 : 0u;
    });
    const uint32_t through = warp_prefix_sum(mine);
    const uint32_t of_warp = block.share(through);
    const uint32_t before =
        through - mine + __reduce_add_sync(kAllLanes, lane < warp_index() ? of_warp : 0);
    const int n_ties = count - int(__reduce_add_sync(kAllLanes, of_warp) & 0xffff);

    int ties = int(before >> 16);
    Candidate* winner = r.winners + row * r.winners_stride + slice * r.count + (before & 0xffff) +
                        min(ties, n_ties);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        if (keys[i] > bar || (keys[i] == bar && ties++ < n_ties)) {
            *winner++ = {r.field ? field[first + i].token : first + i, from_sort_key(keys[i])};
        }
    }
}

size_t n_slices(const Selection& s) {
    return size_t(s.layout.n_rows) * ceil_div(s.n_vocab, kSlice);
}

}  // namespace

// Rounds take turns in two buffers with room for the first one's winners. The totals follow.
size_t selection_workspace(const Selection& s) {
    return n_slices(s) * (2 * s.layout.count * sizeof(Candidate) + sizeof(SliceTotals));
}

void launch_selection(const Selection& s, void* workspace, void* stream) {
    const size_t buffer_size = n_slices(s) * s.layout.count;
    auto* const buffers = static_cast<Candidate*>(workspace);
    auto* const totals = reinterpret_cast<SliceTotals*>(buffers + 2 * buffer_size);
    auto* const finalists = reinterpret_cast<Candidate*>(s.y + s.layout.candidates(0));
    Round round{nullptr, s.n_vocab, s.layout.count, nullptr, 0};
    for (int turn = 0; round.field != finalists; turn ^= 1) {
        const int n_blocks = ceil_div(round.size, kSlice);
        round.winners = n_blocks == 1 ? finalists : buffers + turn * buffer_size;
        round.winners_stride =
            n_blocks == 1 ? int(s.layout.header(1) / sizeof(Candidate)) : round.n_winners();
        launch(candidates_kernel, {dim3(s.layout.n_rows, n_blocks), kThreads}, stream, s, round,
               totals);
        round.field = round.winners;
        round.size = round.n_winners();
    }
    launch_tail(s, totals, stream);
}

}  // namespace qn::cuda
