// The largest logits, by a knockout: each block keeps the best of its slice, in their order, and
// the winners meet again until one block holds them all.
#include "ops/cuda/launch.h"
#include "ops/cuda/products/choice.cuh"

namespace qn::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kEach = 16, kSlice = kThreads * kEach;
static_assert(Selection::kMaxCount <= kSlice / 2, "every round must shrink the field");

struct Round {
    TokenRows logits;        // the first round's field
    const Candidate* field;  // later ones'
    int size, count;
    Candidate* winners;

    constexpr int n_winners() const {
        return size / kSlice * count + std::min(size % kSlice, count);
    }
};

__global__ void __launch_bounds__(kThreads) candidates_kernel(const Round r) {
    __shared__ uint32_t posts[2][kWarps];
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
        const float logit = *(r.field ? &field[j].logit : r.logits[row] + j);
        keys[i] = first + i < r.size ? sort_key(logit) : 0;
        best = max(best, keys[i]);
    }

    // Gives lane w the value of warp w, and zero to the other lanes.
    int turn = 0;
    const auto share = [&](uint32_t value) {
        turn ^= 1;
        if (lane == kWarp - 1) posts[turn][warp_index()] = value;
        __syncthreads();
        return lane < kWarps ? posts[turn][lane] : 0;
    };
    const auto count_mine = [&](auto passes) {
        uint32_t n = 0;
#pragma unroll
        for (uint32_t key : keys) n += passes(key);
        return n;
    };

    // Find, bit by bit, a bar that `count` keys reach, or more only if they tie with it.
    uint32_t bar = 0;
    if (count == 1) {
        bar = __reduce_max_sync(kAllLanes, share(__reduce_max_sync(kAllLanes, best)));
    } else {
        for (uint32_t bit = 1u << 31; bit; bit /= 2) {
            const uint32_t mine = count_mine([&](uint32_t key) { return key >= (bar | bit); });
            const int n = __reduce_add_sync(kAllLanes, share(__reduce_add_sync(kAllLanes, mine)));
            if (n >= count) bar |= bit;
            if (n == count) break;
        }
    }

    // One prefix sum counts both the keys above the bar and, in its upper half, those on it.
    const uint32_t mine = count_mine([&](uint32_t key) {
        return key > bar ? 1u : key == bar ? 1u << 16 : 0u;
    });
    uint32_t through = mine;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
        const uint32_t other = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += other;
    }
    const uint32_t of_warp = share(through);
    const uint32_t before =
        through - mine + __reduce_add_sync(kAllLanes, lane < warp_index() ? of_warp : 0);
    const int n_ties = count - int(__reduce_add_sync(kAllLanes, of_warp) & 0xffff);

    int ties = int(before >> 16);
    Candidate* winner = r.winners + int64_t(row) * r.n_winners() + slice * r.count +
                        (before & 0xffff) + min(ties, n_ties);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        if (keys[i] > bar || (keys[i] == bar && ties++ < n_ties)) {
            *winner++ = {r.field ? field[first + i].token : first + i, from_sort_key(keys[i])};
        }
    }
}

// The candidates that the first round leaves. Later rounds take turns in two such buffers.
size_t buffer_size(const Selection& s) {
    return size_t(s.n_rows) * ceil_div(s.n_vocab, kSlice) * s.count;
}

}  // namespace

size_t selection_workspace(const Selection& s) { return 2 * buffer_size(s) * sizeof(Candidate); }

void launch_selection(const Selection& s, void* workspace, void* stream) {
    Round round{s.logits, nullptr, s.n_vocab, s.count, nullptr};
    for (int turn = 0; round.field != s.y; turn ^= 1) {
        const int n_slices = ceil_div(round.size, kSlice);
        round.winners =
            n_slices == 1 ? s.y : static_cast<Candidate*>(workspace) + turn * buffer_size(s);
        launch(candidates_kernel, {dim3(s.n_rows, n_slices), kThreads}, stream, round);
        round.field = round.winners;
        round.size = round.n_winners();
    }
}

}  // namespace qn::cuda
