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

// Gives lane i < count the expert with the i-th largest logit, and that logit. Among equals the
// lower expert wins.
__device__ __forceinline__ Choice rank_experts(const Mixture& m, int token, int count) {
    constexpr int kEach = Mixture::kMaxExperts / kWarp;
    const int lane = lane_index();
    uint32_t keys[kEach];
    float logits[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
        logits[i] = __ldcg(m.logits[token] + min(i * kWarp + lane, m.n_experts - 1));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i)
        keys[i] = i * kWarp + lane < m.n_experts ? sort_key(logits[i]) : 0;

    Choice mine{};
#pragma unroll 1
    for (int rank = 0; rank < count; ++rank) {
        // A tournament, as a scan would be one long chain of dependent instructions.
        uint32_t best[kEach];
        int where[kEach];
#pragma unroll
        for (int i = 0; i < kEach; ++i) best[i] = keys[i], where[i] = i;
#pragma unroll
        for (int step = 1; step < kEach; step *= 2) {
#pragma unroll
            for (int i = 0; i < kEach; i += 2 * step) {
                if (best[i + step] > best[i]) best[i] = best[i + step], where[i] = where[i + step];
            }
        }
        const uint32_t top = __reduce_max_sync(kAllLanes, best[0]);
        const int expert = __reduce_min_sync(
            kAllLanes, best[0] == top ? where[0] * kWarp + lane : Mixture::kMaxExperts);
        if (lane == rank) mine = {expert, from_sort_key(top)};
#pragma unroll
        for (int i = 0; i < kEach; ++i) keys[i] = expert - lane == i * kWarp ? 0 : keys[i];
    }
    return mine;
}

// Gives lane i the expert in slot i, and its weight.
__device__ __forceinline__ Choice fill_slots(const Mixture& m, int token) {
    const float shared_logit = m.has_shared() ? __ldcg(m.shared_logit[token]) : 0;
    const Choice ranked = rank_experts(m, token, m.n_used);
    const float top = __shfl_sync(kAllLanes, ranked.value, 0);
    const bool routed = lane_index() < m.n_used;
    const float odds = routed ? fast_exp(ranked.value - top) : 0;
    const float weight = odds * fast_reciprocal(warp_sum(odds));
    return {ranked.expert, routed ? weight : sigmoid(shared_logit)};
}

}  // namespace qn::cuda
