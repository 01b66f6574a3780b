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

// Ranks a row of logits. Its constructor reads none of them, and so can come before the wait.
class Ranker {
public:
    __device__ __forceinline__ Ranker(const float* logits, int n_experts, Shortlist& list)
        : mine_(opaque_pointer(logits + 4 * lane_index())),
          left_(opaque(n_experts - 4 * lane_index())),
          list_(list) {}

    // The `count` largest logits and their experts, best first. Among equals the lower expert wins.
    __device__ __forceinline__ const Choice* rank(int count) const {
        float logits[kEach];
        load(logits);
        const int size = shortlist(logits, find_bar(logits, count));
#pragma unroll 1
        for (int i = lane_index(); i < size; i += kWarp) {
            const uint64_t entry = list_.entries[i];
            int rank = 0;
#pragma unroll 1
            for (int first = 0; first < size; first += Shortlist::kStride) {
#pragma unroll
                for (int j = 0; j < Shortlist::kStride; ++j)
                    rank += list_.entries[first + j] > entry;
            }
            if (rank < count)
                list_.ranked[rank] = {int(~uint32_t(entry)), from_sort_key(uint32_t(entry >> 32))};
        }
        __syncwarp();
        return list_.ranked;
    }

private:
    static constexpr int kEach = Mixture::kMaxExperts / kWarp;

    // From this lane's first expert to its i-th.
    static constexpr int offset(int i) { return i / 4 * 4 * kWarp + i % 4; }

    __device__ __forceinline__ void load(float (&logits)[kEach]) const {
#pragma unroll
        for (int i = 0; i < kEach; i += 4) {
            float4 four = {};
            if (offset(i) < left_) four = __ldcg(&at<float4>(mine_ + offset(i)));
            logits[i] = four.x, logits[i + 1] = four.y, logits[i + 2] = four.z,
            logits[i + 3] = four.w;
        }
        if (offset(kEach - 1) < left_) return;
#pragma unroll
        for (int i = 0; i < kEach; ++i) logits[i] = offset(i) < left_ ? logits[i] : -INFINITY;
    }

    // The count-th largest of the lanes' best: enough logits reach it, and few more.
    __device__ __forceinline__ float find_bar(const float (&logits)[kEach], int count) const {
        float best[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll
        for (int i = 0; i < kEach; ++i) best[i % 4] = fmaxf(best[i % 4], logits[i]);
        const float mine = fmaxf(fmaxf(best[0], best[1]), fmaxf(best[2], best[3]));
        list_.bests[lane_index()] = mine;
        __syncwarp();
        float4 above = {};
#pragma unroll
        for (int i = 0; i < kWarp; i += 4) {
            const float4 theirs = at<float4>(list_.bests + i);
            above.x += theirs.x > mine, above.y += theirs.y > mine;
            above.z += theirs.z > mine, above.w += theirs.w > mine;
        }
        const bool reaches = (above.x + above.y) + (above.z + above.w) < float(count);
        return from_sort_key(~__reduce_max_sync(kAllLanes, reaches ? ~sort_key(mine) : 0));
    }

    // Lists the logits that are not below the bar, NaNs among them, and returns their number.
    __device__ __forceinline__ int shortlist(const float (&logits)[kEach], float bar) const {
        const int lane = lane_index();
        uint32_t passed = 0;
#pragma unroll
        for (int i = 0; i < kEach; i += 4)
            at<float4>(list_.logits + 4 * lane + offset(i)) =
                make_float4(logits[i], logits[i + 1], logits[i + 2], logits[i + 3]);
#pragma unroll
        for (int i = 0; i < kEach; ++i) passed |= uint32_t(!(logits[i] < bar)) << i;
        int size = 0;
        // Each round takes one from every lane that has any left. There are seldom more than three.
#pragma unroll 1
        for (unsigned busy; (busy = __ballot_sync(kAllLanes, passed)); passed &= passed - 1) {
            if (passed) {
                const int i = __ffs(passed) - 1, expert = 4 * lane + offset(i);
                list_.entries[size + __popc(busy & ((1u << lane) - 1))] =
                    offset(i) < left_
                        ? uint64_t(sort_key(list_.logits[expert])) << 32 | ~uint32_t(expert)
                        : 0;
            }
            size += __popc(busy);
        }
        if (lane < Shortlist::kStride) list_.entries[size + lane] = 0;
        __syncwarp();
        return size;
    }

    const float* const mine_;
    const int left_;  // experts from this lane's first on
    Shortlist& list_;
};

// Gives lane i the expert in slot i, and its weight.
__device__ __forceinline__ Choice fill_slots(const Mixture& m, int token, Shortlist& list) {
    const float shared_logit = m.has_shared() ? __ldcg(m.shared_logit[token]) : 0;
    const Choice* const best = Ranker(m.logits[token], m.n_experts, list).rank(m.n_used);
    const bool routed = lane_index() < m.n_used;
    const Choice ranked = routed ? best[lane_index()] : Choice{};
    const float odds = routed ? fast_exp(ranked.value - best[0].value) : 0;
    const float weight = odds * fast_reciprocal(warp_sum(odds));
    return {ranked.expert, routed ? weight : sigmoid(shared_logit)};
}

}  // namespace qn::cuda
