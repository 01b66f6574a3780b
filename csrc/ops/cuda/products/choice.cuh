// The choice of a token's experts, by one warp.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/products/products.h"

namespace qn::cuda {

// Past L1, as a grid may read it before its wait, where L1 could still hold an earlier layer's.
__device__ __forceinline__ Choice read_choice(const Choice* choice) {
    return {__ldcg(&choice->expert), __ldcg(&choice->value)};
}

// A row of logits, spread over a warp.
class Logits {
public:
    Logits() = default;

    // Only starts the loads.
    __device__ __forceinline__ Logits(const float* row, int n_experts)
        : left_(n_experts - 4 * lane_index()) {
#pragma unroll
        for (int i = 0; i < kEach; i += 4) {
            float4 four = {};
            if (offset(i) < left_)
                four = load_relaxed(&at<float4>(row + 4 * lane_index() + offset(i)));
            values_[i] = four.x, values_[i + 1] = four.y;
            values_[i + 2] = four.z, values_[i + 3] = four.w;
        }
    }

    // The `count` largest logits and their experts, best first. Among equals the lower expert wins.
    __device__ __forceinline__ const Choice* rank(int count, Shortlist& list) {
        return rank(count, list, list.ranked);
    }

    __device__ __forceinline__ const Choice* rank(int count, Shortlist& list, Choice* ranked) {
        uint32_t present = (1 << kEach) - 1;
        if (offset(kEach - 1) >= left_) {
#pragma unroll
            for (int i = 0; i < kEach; ++i) {
                if (offset(i) >= left_) values_[i] = -INFINITY, present ^= 1 << i;
            }
        }
        const int size = shortlist(present, find_bar(count, list), list);
#pragma unroll 1
        for (int i = lane_index(); i < size; i += kWarp) {
            const uint64_t entry = list.entries[i];
            int rank = 0;
#pragma unroll 1
            for (int first = 0; first < size; first += Shortlist::kStride) {
#pragma unroll
                for (int j = 0; j < Shortlist::kStride; ++j)
                    rank += list.entries[first + j] > entry;
            }
            if (rank < count)
                ranked[rank] = {int(~uint32_t(entry)), from_sort_key(uint32_t(entry >> 32))};
        }
        __syncwarp();
        return ranked;
    }

private:
    static constexpr int kEach = Mixture::kMaxExperts / kWarp;

    // From this lane's first expert to its i-th.
    static constexpr int offset(int i) { return i / 4 * 4 * kWarp + i % 4; }

    // The count-th largest of the lanes' best: enough logits reach it, and few more.
    __device__ __forceinline__ float find_bar(int count, Shortlist& list) const {
        float best[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll
        for (int i = 0; i < kEach; ++i) best[i % 4] = fmaxf(best[i % 4], values_[i]);
        const float mine = fmaxf(fmaxf(best[0], best[1]), fmaxf(best[2], best[3]));
        list.bests[lane_index()] = mine;
        __syncwarp();
        float4 above = {};
#pragma unroll
        for (int i = 0; i < kWarp; i += 4) {
            const float4 theirs = at<float4>(list.bests + i);
            above.x += theirs.x > mine, above.y += theirs.y > mine;
            above.z += theirs.z > mine, above.w += theirs.w > mine;
        }
        const bool reaches = (above.x + above.y) + (above.z + above.w) < float(count);
        return from_sort_key(~__reduce_max_sync(kAllLanes, reaches ? ~sort_key(mine) : 0));
    }

    // Lists the logits that are not below the bar, NaNs among them, and returns their number.
    __device__ __forceinline__ int shortlist(uint32_t present, float bar, Shortlist& list) const {
        const int lane = lane_index();
        uint32_t passed = 0;
#pragma unroll
        for (int i = 0; i < kEach; i += 4)
            at<float4>(list.logits + 4 * lane + offset(i)) =
                make_float4(values_[i], values_[i + 1], values_[i + 2], values_[i + 3]);
#pragma unroll
        for (int i = 0; i < kEach; ++i) passed |= uint32_t(!(values_[i] < bar)) << i;
        passed &= present;
        int size = 0;
        // Each round takes one from every lane that has any left. There are seldom more than three.
#pragma unroll 1
        for (unsigned busy; (busy = __ballot_sync(kAllLanes, passed)); passed &= passed - 1) {
            if (passed) {
                const int expert = 4 * lane + offset(__ffs(passed) - 1);
                list.entries[size + __popc(busy & ((1u << lane) - 1))] =
                    uint64_t(sort_key(list.logits[expert])) << 32 | ~uint32_t(expert);
            }
            size += __popc(busy);
        }
        if (lane < Shortlist::kStride) list.entries[size + lane] = 0;
        __syncwarp();
        return size;
    }

    float values_[kEach];
    int left_;  // experts from this lane's first on
};

// All that the router says about a token.
struct Scores {
    Logits routed;
    float shared;

    __device__ __forceinline__ static Scores load(const Mixture& m, int token) {
        return {{m.logits[token], m.n_experts}, m.has_shared() ? __ldcg(m.shared_logit[token]) : 0};
    }
};

// Gives lane i the expert in slot i, and its weight.
__device__ __forceinline__ Choice weigh(const Choice* best, int n_used, float shared_logit) {
    const bool routed = lane_index() < n_used;
    const Choice ranked = routed ? best[lane_index()] : Choice{};
    const float odds = routed ? fast_exp(ranked.value - best[0].value) : 0;
    const float weight = odds * fast_reciprocal(warp_sum(odds));
    return {ranked.expert, routed ? weight : sigmoid(shared_logit)};
}

__device__ __forceinline__ Choice fill_slots(const Mixture& m, Scores scores, Shortlist& list) {
    return weigh(scores.routed.rank(m.n_used, list), m.n_used, scores.shared);
}

}  // namespace qn::cuda
