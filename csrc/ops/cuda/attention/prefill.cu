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

static_assert(kPageTokens % kKeys == 0);

// One KV head's keys or values. A page's address is loaded a tile before it is needed.
template <int kDim>
class Source {
public:
    __device__ Source(const AttentionArgs& args, const CacheRows& cache, const char* gathered,
                      const PrefillBlock<kKeys>& block)
        : cache_(cache),
          gathered_(gathered),
          row_bytes_(2 * kDim * args.heads.n_kv),
          last_key_(args.n_kv - 1),
          kv_head_(block.kv_head) {
        aim(block.first_key);
    }

    __device__ void fetch(HalfTile<kKeys, kDim>& tile, int first_key) {
        constexpr int kPerRow = kDim / 8;
        const int row = threadIdx.x / kPerRow, column = threadIdx.x % kPerRow * 8;
        const int64_t offset = gathered_ ? int64_t(first_key) * row_bytes_ + 2 * kv_head_ * kDim
                                         : cache_.head(first_key, kv_head_, kDim);
        const char* from = base_ + offset + (row * row_bytes_ + 2 * column);
#pragma unroll
        for (int i = 0; i < kKeys; i += kThreads / kPerRow)
            cp_async(&tile.rows[row + i][column], from + i * row_bytes_);
        aim(first_key + kKeys);
    }

private:
    __device__ void aim(int key) {
        base_ = gathered_ ? gathered_ : cache_.page(0, min(key, last_key_));
    }

    const CacheRows& cache_;
    const char *const gathered_, *base_;
    const int row_bytes_, last_key_, kv_head_;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    prefill(const __grid_constant__ AttentionArgs args, const GatheredRows gathered,
            const Splits splits) {
    auto* const stages = dynamic_shared<Stage<kDim>>();
    const PrefillBlock<kKeys> block(args, splits);
    Source<kDim> keys(args, args.keys, gathered.keys, block),
        values(args, args.values, gathered.values, block);
    const auto fetch_tile = [&](int tile) {
        if (tile >= block.n_tiles) return;
        keys.fetch(stages[tile % 2].keys, block.first_key + tile * kKeys);
        values.fetch(stages[tile % 2].values, block.first_key + tile * kKeys);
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
    const bool has_rows = block.row(args, 16 * warp_index()).exists;
    for (int tile = 0; tile < block.n_tiles; ++tile) {
        cp_async_wait();
        __syncthreads();
        fetch_tile(tile + 1);
        if (!has_rows) continue;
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

void attend_prefill(const AttentionArgs& args, GatheredRows rows, const Splits& splits,
                    void* stream) {
    AttentionWidths::dispatch(args.heads.dim, [&](auto dim) {
        launch(prefill<dim()>, {prefill_blocks(args, splits), kThreads, 2 * sizeof(Stage<dim()>)},
               stream, args, rows, splits);
    });
}

}  // namespace qn::cuda
