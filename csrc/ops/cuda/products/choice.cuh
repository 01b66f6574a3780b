// The choice of a token's experts, by one warp.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/products/products.h"

namespace qn::cuda {

// Integers in the order of their floats, NaNs included. None is zero, which can stand for "none".
__device__ __forceinline__ uint32_t sort_key(float x) {
    const uint32_t bits = __float_as_uint(x);
    return max(bits ^ (uint32_t(int(bits) >> 31) | 0x80000000), 1u);
}

__device__ __forceinline__ float from_sort_key(uint32_t key) {
    return __uint_as_float(key ^ (uint32_t(int(~key) >> 31) | 0x80000000));
}

// Past L1, as a grid may read it before its wait, where L1 could still hold an earlier layer's.
__device__ __forceinline__ Choice read_choice(const Choice* choice) {
    return {__ldcg(&choice->expert), __ldcg(&choice->value)};
}

__device__ __forceinline__ const float* opaque_pointer(const float* p) {
    const int2 words = bit_cast<int2>(p);
    return bit_cast<const float*>(make_int2(opaque(words.x), opaque(words.y)));
}

// Gives lane i < count the expert with the i-th largest logit, and that logit. Among equals the
// lower expert wins.
__device__ __forceinline__ Choice rank_experts(const float* row, int n_experts, int count,
                                               Shortlist& list) {
    constexpr int kEach = Mixture::kMaxExperts / kWarp;
    const int lane = lane_index(), left = n_experts - lane;
    // Conditional loads would go in batches, as predicates are few. And the compiler would rebuild
    // the row's address for each.
    const float* base = opaque_pointer(row);
    float logits[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
        logits[i] = __ldcg(base + unsigned(min(i * kWarp + lane, n_experts - 1)));
    uint32_t keys[kEach], best = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        keys[i] = i * kWarp < left ? sort_key(logits[i]) : 0;
        best = max(best, keys[i]);
    }

    // The count-th largest of the lanes' best is a bar that enough logits reach, and few more.
    uint32_t bar = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
        bar = __reduce_max_sync(kAllLanes, best);
        if (best == bar) best = 0;
    }
    bar = max(bar, 1u);
    int mine = 0;
#pragma unroll
    for (uint32_t key : keys) mine += key >= bar;
    // A prefix sum, bit by bit, as votes need not wait for each other.
    int place = 0;
#pragma unroll
    for (int bit = 1; bit <= kEach; bit *= 2) {
        place += bit * __popc(__ballot_sync(kAllLanes, mine & bit) & ((1u << lane) - 1));
    }
    const int size = __reduce_add_sync(kAllLanes, mine);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        if (keys[i] >= bar)
            list.entries[place++] = uint64_t(keys[i]) << 32 | ~uint32_t(i * kWarp + lane);
    }
    if (lane < 4) list.entries[size + lane] = 0;
    __syncwarp();

#pragma unroll 1
    for (int i = lane; i < size; i += kWarp) {
        const uint64_t entry = list.entries[i];
        int rank = 0;
#pragma unroll 1
        for (int first = 0; first < size; first += 4) {
#pragma unroll
            for (int j = first; j < first + 4; ++j) rank += list.entries[j] > entry;
        }
        if (rank < count)
            list.ranked[rank] = {int(~uint32_t(entry)), from_sort_key(uint32_t(entry >> 32))};
    }
    __syncwarp();
    return lane < count ? list.ranked[lane] : Choice{};
}

// Gives lane i the expert in slot i, and its weight.
__device__ __forceinline__ Choice fill_slots(const Mixture& m, int token, Shortlist& list) {
    const float shared_logit = m.has_shared() ? __ldcg(m.shared_logit[token]) : 0;
    const Choice ranked = rank_experts(m.logits[token], m.n_experts, m.n_used, list);
    const float top = __shfl_sync(kAllLanes, ranked.value, 0);
    const bool routed = lane_index() < m.n_used;
    const float odds = routed ? fast_exp(ranked.value - top) : 0;
    const float weight = odds * fast_reciprocal(warp_sum(odds));
    return {ranked.expert, routed ? weight : sigmoid(shared_logit)};
}

}  // namespace qn::cuda
