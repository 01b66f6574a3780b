// Flash attention for a prompt, on Hopper. One thread keeps the copy engine fetching keys and
// values, and two warpgroups multiply 64 rows each. A tile's softmax runs while the tensor cores
// add the values of the tile before.
#include "ops/cuda/attention/prefill.cuh"
#include "ops/cuda/tile_ring.cuh"

namespace qn::cuda {
namespace {

constexpr int kKeys = 80, kStages = 2;
constexpr int kMathWarps = kPrefillRows / 16, kThreads = kMathWarps * kWarp + kWarpgroup;

template <int kDim>
struct Shared {
    SwizzledTile<64, kDim> q[2];
    TileRing<kKeys, kDim, kStages> keys, values;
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
    auto &keys = shared.keys, &values = shared.values;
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
    if (threadIdx.x == 0) shared.keys.init(kMathWarps), shared.values.init(kMathWarps);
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
            const int key = block.first_key + tile * kKeys, column = block.kv_head * kDim;
            if (tile < block.n_tiles) shared.keys.fill(tile, key_map, key, column);
            if (tile > 0) shared.values.fill(tile - 1, value_map, key - kKeys, column);
        }
    }
}

}  // namespace

void attend_prefill_hopper(const AttentionArgs& args, GatheredRows rows, const Splits& splits,
                           void* stream) {
    const auto map = [&](const char* data) {
        return map_tiles(data, args.n_kv, 2 * args.heads.n_kv * args.heads.dim, kKeys);
    };
    HopperWidths::dispatch(args.heads.dim, [&](auto dim) {
        launch(prefill_hopper<dim()>,
               {prefill_blocks(args, splits), kThreads, sizeof(Shared<dim()>)}, stream, args,
               splits, map(rows.keys), map(rows.values));
    });
}

}  // namespace qn::cuda
