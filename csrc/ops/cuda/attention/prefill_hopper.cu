// Flash attention for a prompt, on Hopper. One thread keeps the copy engine fetching keys and
// values, and two warpgroups multiply 64 rows each. A tile's softmax runs while the tensor cores
// add the values of the tile before.
#include "ops/cuda/attention/prefill.cuh"
#include "ops/cuda/hopper.cuh"

namespace qn::cuda {
namespace {

constexpr int kKeys = 80, kStages = 2;
constexpr int kMathWarps = kPrefillRows / 16, kThreads = kMathWarps * kWarp + kWarpgroup;

// A ring of tiles of keys or of values.
template <int kDim>
struct Ring {
    using Tile = SwizzledTile<kKeys, kDim>;
    Tile* tiles;
    Barrier *filled, *drained;

    __device__ void fill(int i, const TileMap& map, int first_key, int kv_head) const {
        if (i >= kStages) drained[i % kStages].wait(i / kStages - 1);
        filled[i % kStages].arrive_expecting(sizeof(Tile));
#pragma unroll
        for (int panel = 0; panel < kDim / kPanel; ++panel) {
            copy_panel(tiles[i % kStages].panels[panel], map, first_key + i * kKeys,
                       kv_head * kDim + panel * kPanel, filled[i % kStages]);
        }
    }

    __device__ const Tile& acquire(unsigned i) const {
        filled[i % kStages].wait(i / kStages);
        return tiles[i % kStages];
    }

    __device__ void release(unsigned i) const {
        if (lane_index() == 0) drained[i % kStages].arrive();
    }
};

template <int kDim>
struct Shared {
    SwizzledTile<64, kDim> q[2];
    SwizzledTile<kKeys, kDim> tiles[2][kStages];
    Barrier filled[2][kStages], drained[2][kStages];

    __device__ Ring<kDim> ring(int i) { return {tiles[i], filled[i], drained[i]}; }
};

template <int kDim>
__device__ __forceinline__ void load_queries(SwizzledTile<64, kDim>& q, const AttentionArgs& args,
                                             const PrefillBlock<kKeys>& block) {
    const QueryRow mine = block.row(args, 16 * warp_index() + lane_index() % 16);
    const int64_t offset = mine.token * args.q.stride + mine.head * kDim;
#pragma unroll
    for (int row = 0; row < 16; ++row) {
        const float* const from = args.q.data + __shfl_sync(kAllLanes, offset, row);
#pragma unroll
        for (int first = 0; first < kDim; first += 4 * kWarp) {
            const int column = first + 4 * lane_index();
            store_f16(q.element(warp_index() % 4 * 16 + row, column),
                      at<float4>(from + column) * query_scale<kDim>());
        }
    }
    publish_to_tensor_cores();
    sync_group(1 + warp_index() / 4, kWarpgroup);
}

template <int kDim>
__device__ __forceinline__ void start_scores(float (&scores)[kKeys / 8][4],
                                             const SwizzledTile<64, kDim>& q,
                                             const SwizzledTile<kKeys, kDim>& keys) {
    const uint64_t left = q.descriptor(), right = keys.descriptor();
    wgmma_begin();
#pragma unroll
    for (int d = 0; d < kDim; d += 16)
        wgmma(scores, left + q.offset(0, d), right + keys.offset(0, d), d > 0);
    wgmma_commit();
}

template <int kDim>
__device__ __forceinline__ void start_values(float (&o)[kDim / 8][4],
                                             const uint32_t (&weights)[kKeys / 16][4],
                                             const SwizzledTile<kKeys, kDim>& values) {
    const uint64_t right = values.descriptor();
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
        for (int d = 0; d < kDim; d += 128)
            wgmma_128(o + d / 8, weights[key / 16], right + values.offset(key, d));
    }
    wgmma_commit();
}

template <int kDim>
__device__ __forceinline__ void multiply(Shared<kDim>& shared, const AttentionArgs& args,
                                         const Splits& splits, const PrefillBlock<kKeys>& block) {
    const Ring<kDim> keys = shared.ring(0), values = shared.ring(1);
    // The shuffle tells the compiler that descriptors can live in uniform registers.
    SwizzledTile<64, kDim>& q = shared.q[__shfl_sync(kAllLanes, warp_index() / 4, 0)];
    load_queries(q, args, block);

    PrefillAccumulator<kDim, kKeys> accumulator(args, block);
    if (block.n_tiles > 0) {
        float scores[kKeys / 8][4] = {};
        uint32_t weights[kKeys / 16][4];
        start_scores(scores, q, keys.acquire(0));
        wgmma_wait<0>(scores);
        keys.release(0);
        accumulator.weigh(scores);
        to_left_operands(weights, scores);
        for (int tile = 1; tile < block.n_tiles; ++tile) {
            start_scores(scores, q, keys.acquire(tile));
            start_values(accumulator.o, weights, values.acquire(tile - 1));
            wgmma_wait<1>(scores);
            keys.release(tile);
            accumulator.weigh(scores);
            wgmma_wait<0>(accumulator.o);
            values.release(tile - 1);
            accumulator.rescale();
            to_left_operands(weights, scores);
        }
        start_values(accumulator.o, weights, values.acquire(block.n_tiles - 1));
        wgmma_wait<0>(accumulator.o);
    }
    start_next_grid();
    accumulator.store(args, splits, block);
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_hopper(const AttentionArgs args, const Splits splits,
                   const __grid_constant__ TileMap key_map,
                   const __grid_constant__ TileMap value_map) {
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    const PrefillBlock<kKeys> block(args, splits);
    if (threadIdx.x < 2 * kStages) {
        shared.filled[threadIdx.x / kStages][threadIdx.x % kStages].init(1);
        shared.drained[threadIdx.x / kStages][threadIdx.x % kStages].init(kMathWarps);
        publish_to_tensor_cores();
    }
    __syncthreads();
    wait_for_inputs();

    if (warp_index() < kMathWarps) {
        claim_registers<240>();
        multiply(shared, args, splits, block);
    } else {
        yield_registers<24>();
        if (threadIdx.x != kMathWarps * kWarp) return;
        // In the order of use: keys run one tile ahead.
        for (int tile = 0; tile <= block.n_tiles; ++tile) {
            if (tile < block.n_tiles)
                shared.ring(0).fill(tile, key_map, block.first_key, block.kv_head);
            if (tile > 0) shared.ring(1).fill(tile - 1, value_map, block.first_key, block.kv_head);
        }
    }
}

}  // namespace

void attend_prefill_hopper(const AttentionArgs& args, const Splits& splits, void* stream) {
    const auto map = [&](const CacheRows& cache) {
        return map_tiles(cache.data, args.n_kv, cache.row_bytes, kKeys);
    };
    HopperWidths::dispatch(args.heads.dim, [&](auto dim) {
        launch(prefill_hopper<dim()>,
               {prefill_blocks(args, splits), kThreads, sizeof(Shared<dim()>)}, stream, args,
               splits, map(args.keys), map(args.values));
    });
}

}  // namespace qn::cuda
