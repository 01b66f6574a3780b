// Flash attention for a prompt, on any supported GPU. Queries stay in registers, which leaves
// shared memory to two stages of keys and values.
#include "ops/cuda/attention/prefill.cuh"

namespace qn::cuda {
namespace {

constexpr int kThreads = kPrefillRows / 16 * kWarp, kKeys = 32;

template <int kDim>
struct Stage {
    HalfTile<kKeys, kDim> keys, values;
};

template <int kDim>
__device__ __forceinline__ void fetch(HalfTile<kKeys, kDim>& tile, const CacheRows& cache,
                                      int first_key, int kv_head) {
    constexpr int kPerRow = kDim / 8;
    const int row = threadIdx.x / kPerRow, column = threadIdx.x % kPerRow * 8;
    const char* from =
        cache.data + (first_key + row) * cache.row_bytes + 2 * (kv_head * kDim + column);
#pragma unroll
    for (int i = 0; i < kKeys; i += kThreads / kPerRow)
        cp_async(&tile.rows[row + i][column], from + i * cache.row_bytes);
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    prefill(const AttentionArgs args, const Splits splits) {
    auto* const stages = dynamic_shared<Stage<kDim>>();
    const PrefillBlock<kKeys> block(args, splits);
    const auto fetch_tile = [&](int tile) {
        if (tile >= block.n_tiles) return;
        fetch(stages[tile % 2].keys, args.keys, block.first_key + tile * kKeys, block.kv_head);
        fetch(stages[tile % 2].values, args.values, block.first_key + tile * kKeys, block.kv_head);
        cp_async_commit();
    };
    wait_for_inputs();
    fetch_tile(0);

    uint32_t q[kDim / 16][4];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const QueryRow row = block.lane_row(args, h);
        const float* const from = args.q[row.token] + row.head * kDim + lane_index() % 4 * 2;
#pragma unroll
        for (int i = 0; i < kDim / 8; ++i) {
            const float2 x = at<float2>(from + 8 * i);
            q[i / 2][i % 2 * 2 + h] =
                pack_f16(x.x * query_scale<kDim>(), x.y * query_scale<kDim>());
        }
    }

    PrefillAccumulator<kDim, kKeys> accumulator(args, block);
    for (int tile = 0; tile < block.n_tiles; ++tile) {
        cp_async_wait();
        __syncthreads();
        fetch_tile(tile + 1);
        const Stage<kDim>& stage = stages[tile % 2];
        float scores[kKeys / 8][4] = {};
        uint32_t weights[kKeys / 16][4], right[4];
#pragma unroll
        for (int d = 0; d < kDim; d += 16) {
#pragma unroll
            for (int key = 0; key < kKeys; key += 16) {
                stage.keys.load_right_transposed(right, key, d);
                mma_16x16(scores + key / 8, q[d / 16], right);
            }
        }
        accumulator.weigh(scores);
        accumulator.rescale();
        to_left_operands(weights, scores);
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
            for (int d = 0; d < kDim; d += 16) {
                stage.values.load_right(right, key, d);
                mma_16x16(accumulator.o + d / 8, weights[key / 16], right);
            }
        }
    }
    start_next_grid();
    accumulator.store(args, splits, block);
}

}  // namespace

void attend_prefill(const AttentionArgs& args, const Splits& splits, void* stream) {
    AttentionWidths::dispatch(args.heads.dim, [&](auto dim) {
        launch(prefill<dim()>, {prefill_blocks(args, splits), kThreads, 2 * sizeof(Stage<dim()>)},
               stream, args, splits);
    });
}

}  // namespace qn::cuda
