// Products that are summed in halves over one step, and in floats from step to step.
//
// GeForce cards run the tensor cores at half their rate when they sum in floats. A step is short
// enough that its roundings weigh no more than those of the operands. Inputs lie so far below the
// range of halves that a sum cannot overflow unless its weights average more than 2.
#pragma once

#include "ops/cuda/products/halves.cuh"
#include "ops/cuda/swizzle.cuh"

namespace qn::cuda::gemm {

// Of kTiles tiles of rows, and kGroups times 8 tokens. A product must wait for the last one to the
// same sums, which takes four sets to hide.
template <int kTiles, int kGroups>
class HalfSums {
public:
    template <class Tokens>
    __device__ __forceinline__ HalfSums(const Weights* a, Tokens& b, int first_token) : halves_{} {
        const int lane = lane_index();
#pragma unroll
        for (int slice = 0; slice < kSlices; slice += 2) {
            const __half* const mine = b.element(lane % 8, 16 * slice + lane / 8 * 8);
            uint32_t r[kGroups][4];
#pragma unroll
            for (int group = 0; group < kGroups; ++group)
                ldmatrix(r[group], mine + (first_token + 8 * group) * kPanel);
#pragma unroll
            for (int i = 0; i < 2 * kSets; ++i) {
                const int tile = i % kTiles, group = i / kTiles % kGroups, j = i / kSets;
                mma_f16(halves_[tile][group], a[tile][slice + j], r[group][2 * j],
                        r[group][2 * j + 1]);
            }
        }
    }

    template <class Sums>
    __device__ __forceinline__ void add_to(Sums* sums, int first_token) const {
#pragma unroll
        for (int i = 0; i < 2 * kSets; ++i) {
            const int tile = i % kTiles, group = i / kTiles % kGroups, r = i / kSets;
            const float2 pair = unpack_f16(halves_[tile][group][r]);
            float* const own = sums[tile][first_token / 8 + group] + 2 * r;
            own[0] += pair.x, own[1] += pair.y;
        }
    }

private:
    static constexpr int kSets = kTiles * kGroups;

    uint32_t halves_[kTiles][kGroups][2];
};

}  // namespace qn::cuda::gemm
