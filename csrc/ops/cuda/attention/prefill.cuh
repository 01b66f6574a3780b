// What the two prefill kernels share. A block takes kPrefillRows query rows of one KV head, heads
// running fastest, so that any group size fills the tensor cores. A warp takes 16 of the rows.
#pragma once

#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/attention/softmax.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {

inline dim3 prefill_blocks(const AttentionArgs& args, const Splits& splits) {
    return dim3(args.heads.n_kv * ceil_div(args.n_tokens * args.group(), kPrefillRows),
                splits.count);
}

struct QueryRow {
    int token, head;
    bool exists;  // the rows past the last repeat it
};

// A block's rows, and its split's tiles of kKeys keys.
template <int kKeys>
struct PrefillBlock {
    int kv_head, first_row, first_position, first_key, n_tiles;

    __device__ PrefillBlock(const AttentionArgs& args, const Splits& splits)
        : kv_head(blockIdx.x % args.heads.n_kv),
          // The last rows see the most keys, so they start first.
          first_row((gridDim.x - 1 - blockIdx.x) / args.heads.n_kv * kPrefillRows),
          first_position(args.positions[0]) {
        const int all_tiles = (first_position + row(args, kPrefillRows - 1).token) / kKeys + 1;
        const int first_tile = all_tiles * int(blockIdx.y) / splits.count;
        n_tiles = all_tiles * int(blockIdx.y + 1) / splits.count - first_tile;
        first_key = first_tile * kKeys;
    }

    __device__ QueryRow row(const AttentionArgs& args, int i) const {
        const int n_rows = args.n_tokens * args.group(), r = min(first_row + i, n_rows - 1);
        return {r / args.group(), kv_head * args.group() + r % args.group(),
                first_row + i < n_rows};
    }

    // A lane holds two rows of every result.
    __device__ QueryRow lane_row(const AttentionArgs& args, int half) const {
        return row(args, 16 * warp_index() + lane_index() / 4 + 8 * half);
    }
};

// The running softmax and output of a warp's rows.
template <int kDim, int kKeys>
struct PrefillAccumulator {
    float o[kDim / 8][4] = {};

    __device__ PrefillAccumulator(const AttentionArgs& args, const PrefillBlock<kKeys>& block) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            last_key_[h] = block.first_position + block.lane_row(args, h).token - block.first_key;
        }
    }

    // Turns the next tile's scores into weights. Call rescale() before adding their values to o.
    __device__ void weigh(float (&s)[kKeys / 8][4]) {
        if (last_key_[0] < kKeys - 1) {
#pragma unroll
            for (int i = 0; i < kKeys / 2; ++i) {
                if (i / 4 * 8 + i % 2 > last_key_[i / 2 % 2] - lane_index() % 4 * 2)
                    s[i / 4][i % 4] = -INFINITY;
            }
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            last_key_[h] -= kKeys;
            float top = -INFINITY, sum = 0;
#pragma unroll
            for (int i = 0; i < kKeys / 8; ++i)
                top = fmaxf(top, fmaxf(s[i][2 * h], s[i][2 * h + 1]));
            top = warp_max<4>(top);
            const float reference = top > reference_[h] + kSlack ? top : reference_[h];
            shrink_[h] = fast_exp2(reference_[h] - reference);
            reference_[h] = reference;
#pragma unroll
            for (int i = 0; i < kKeys / 4; ++i) {
                float& score = s[i / 2][2 * h + i % 2];
                sum += score = fast_exp2(score - reference);
            }
            sum_[h] = sum_[h] * shrink_[h] + sum;
        }
    }

    __device__ void rescale() {
        if (!__any_sync(kAllLanes, shrink_[0] != 1 || shrink_[1] != 1)) return;
#pragma unroll
        for (int i = 0; i < kDim / 2; ++i) o[i / 4][i % 4] *= shrink_[i / 2 % 2];
    }

    __device__ void store(const AttentionArgs& args, const Splits& splits,
                          const PrefillBlock<kKeys>& block) const {
        const int column = lane_index() % 4 * 2;
        const bool is_final = splits.count == 1;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const float sum = warp_sum<4>(sum_[h]), scale = inverse_sum(sum);
            const QueryRow query = block.lane_row(args, h);
            if (!query.exists) continue;
            const int64_t row =
                blockIdx.y * args.n_rows() + int64_t(query.token) * args.heads.n_query + query.head;
            if (!is_final && column == 0) splits.log_sums[row] = reference_[h] + log2f(sum);
            // All loads come first, since the compiler cannot move one past a store.
            const float* const gate = args.gate(query.token, query.head) + column;
            float2 gates[kDim / 8];
#pragma unroll
            for (int i = 0; i < kDim / 8; ++i) {
                gates[i] = is_final ? at<float2>(gate + 8 * i) : float2{INFINITY, INFINITY};
            }
            float* const out = (is_final ? args.y : splits.outputs) + row * kDim + column;
#pragma unroll
            for (int i = 0; i < kDim / 8; ++i) {
                at<float2>(out + 8 * i) = {o[i][2 * h] * scale * sigmoid(gates[i].x),
                                           o[i][2 * h + 1] * scale * sigmoid(gates[i].y)};
            }
        }
    }

private:
    // Weights may reach 2^kSlack before the reference follows the largest score, so that hardly any
    // tile has to rescale o.
    static constexpr float kSlack = 8;

    int last_key_[2];  // that each row sees, counted from the next tile's first
    float reference_[2] = {kNoScore, kNoScore}, sum_[2] = {}, shrink_[2];
};

}  // namespace qn::cuda
