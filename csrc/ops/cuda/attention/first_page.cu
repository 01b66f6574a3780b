// Both ops of an attention layer, for one token of each sequence whose context is within a page.
//
// So little work takes as long as the longest chain of one warp's instructions. A block takes one
// KV head, and each stage is spread over its warps in another way: RoPE and the softmax by query
// head, the scores by key, and the values by element. Query heads are the 16 rows of every mma.
// Those beyond the group hold anything, which stays in their own results.
#include "ops/cuda/attention/attention.h"
#include "ops/cuda/attention/rope.cuh"
#include "ops/cuda/attention/softmax.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kTile = 16, kWarps = kPageTokens / kTile, kThreads = kWarps * kWarp;
static_assert(kFirstPageGroup == kTile && kWarps == kTile);

template <int kDim>
struct Shared {
    // The gaps spread rows over the banks.
    alignas(16) __half queries[kTile][kDim + 32], fresh_key[kDim];
    alignas(16) float floats[kWarps][kPageTokens + 8];  // a warp's head, and then a head's scores
    HalfTile<kTile, kPageTokens> weights;
};

// One KV head's rows in the page.
struct PageRows {
    __device__ PageRows(const CacheRows& cache, int dim)
        : first(cache.page(blockIdx.y, 0) + cache.head(0, blockIdx.x, dim)),
          stride(unsigned(cache.row_bytes)) {}

    __device__ char* operator[](unsigned key) const { return first + key * stride; }

    char* first;
    unsigned stride;
};

// A warp's 16 keys, in registers. A lane has 8 consecutive elements of every 32, as of the queries.
template <int kDim>
class Keys {
public:
    __device__ __forceinline__ Keys(const PageRows& rows, int position) : position_(position) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int i = 0; i < kDim / 32; ++i) {
                runs_[half][i] =
                    key(half) < position ? load_once(rows[key(half)] + 2 * column(i)) : uint4{};
            }
        }
    }

    __device__ __forceinline__ void score(Shared<kDim>& shared) {
        const int head = lane_index() / 4;
        float sums[2][2][4] = {};  // short chains of mma
#pragma unroll
        for (int i = 0; i < kDim / 32; ++i) {
            const uint4 upper = at<uint4>(&shared.queries[head][column(i)]),
                        lower = at<uint4>(&shared.queries[head + 8][column(i)]);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                uint4& run = runs_[half][i];
                if (key(half) == position_) run = at<uint4>(shared.fresh_key + column(i));
                mma_f16(sums[half][0], {upper.x, lower.x, upper.y, lower.y}, run.x, run.y);
                mma_f16(sums[half][1], {upper.z, lower.z, upper.w, lower.w}, run.z, run.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int half = i / 2, own = i % 2 * 2;
            const auto& [a, b] = sums[half];
            float* const scores = shared.floats[head + 4 * own] + kTile * warp_index() + 8 * half;
            at<float2>(scores + lane_index() % 4 * 2) = {a[own] + b[own], a[own + 1] + b[own + 1]};
        }
    }

private:
    __device__ static int key(int half) {
        return kTile * warp_index() + 8 * half + lane_index() / 4;
    }
    __device__ static int column(int run) { return 32 * run + lane_index() % 4 * 8; }

    const int position_;
    uint4 runs_[2][kDim / 32];
};

// A warp's 16 elements of every value, in the registers that the keys have left.
class Values {
public:
    __device__ __forceinline__ Values(const PageRows& rows, int position) : position_(position) {
        const int offset = 2 * kTile * warp_index() + lane_index() / 4 * 4;
#pragma unroll
        for (int tile = 0; tile < kWarps; ++tile) {
            if (kTile * tile > position) break;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int key = kTile * tile + lane_index() % 4 * 2 + i % 2 + i / 2 * 8;
                pairs_[tile][i] = __ldcg(&at<uint32_t>(rows[min(key, position)] + offset));
            }
        }
    }

    // A lane gets four consecutive elements of heads lane / 4 and lane / 4 + 8.
    __device__ __forceinline__ void average(const HalfTile<kTile, kPageTokens>& weights,
                                            float4 (&results)[2]) const {
        constexpr uint32_t kOnes = 0x3c003c00, kLows = 0x5410, kHighs = 0x7632;
        float even[4] = {}, odd[4] = {}, sums[4] = {};
#pragma unroll
        for (int tile = 0; tile < kWarps; ++tile) {
            if (kTile * tile > position_) break;
            const auto& [a, b, c, d] = pairs_[tile];
            uint32_t left[4];
            weights.load_left(left, 0, kTile * tile);
            mma_f16(even, left, __byte_perm(a, b, kLows), __byte_perm(c, d, kLows));
            mma_f16(odd, left, __byte_perm(a, b, kHighs), __byte_perm(c, d, kHighs));
            mma_f16(sums, left, kOnes, kOnes);
        }
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            results[i / 2] =
                float4{even[i], odd[i], even[i + 1], odd[i + 1]} * fast_reciprocal(sums[i]);
    }

private:
    const int position_;
    uint32_t pairs_[kWarps][4];
};

// The softmax's numerators, by a warp.
__device__ __forceinline__ void weigh(const float* scores, int position, __half* weights) {
    float x[kPageTokens / kWarp];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kPageTokens / kWarp; ++i) {
        const int key = kWarp * i + lane_index();
        x[i] = key <= position ? scores[key] : -INFINITY;
        largest = max(largest, sort_key(x[i]));
    }
    const float top = from_sort_key(__reduce_max_sync(kAllLanes, largest));
#pragma unroll
    for (int i = 0; i < kPageTokens / kWarp; ++i)
        weights[kWarp * i + lane_index()] = __float2half_rn(fast_exp2(x[i] - top));
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    first_page(const RopeArgs args, const __grid_constant__ Frequencies frequencies, float* y) {
    static_assert(kDim <= kPageTokens);
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    start_next_grid();
    const int kv_head = blockIdx.x, seq = blockIdx.y, thread = threadIdx.x, warp = warp_index();
    const int position = args.positions[seq], group = args.group();
    const int64_t first_result = (int64_t(seq) * args.heads.n_query + kv_head * group) * kDim;
    const float* const q_gate = args.q_gate[seq] + kv_head * group * 2 * kDim;
    const PageRows key_rows(args.keys, kDim), value_rows(args.values, kDim);
    const Rotation rotation(frequencies, position);
    Keys<kDim> keys(key_rows, position);
    if (thread / 2 < position) {
#pragma unroll
        for (int i = 0; i < kDim; i += 64)
            prefetch_l2(value_rows[thread / 2] + thread % 2 * kDim + i);
    }
    if (16 * thread < kDim)
        prefetch_l2(args.q_norm + 16 * thread), prefetch_l2(args.k_norm + 16 * thread);

    wait_for_inputs();
    const int from_last = kThreads - 1 - thread;
    const float fresh_value = from_last < kDim ? args.v[seq][kv_head * kDim + from_last] : 0;
#pragma unroll 1
    for (int member = warp; member <= group; member += kWarps) {  // and then the key
        const bool is_query = member < group;
        Head<kDim> head(is_query ? q_gate + member * 2 * kDim : args.k[seq] + kv_head * kDim);
        rotation.norm_and_turn(head, Head<kDim>(is_query ? args.q_norm : args.k_norm),
                               is_query ? args.q_eps : args.k_eps, shared.floats[warp]);
        if (is_query) {
            head.store_f16(shared.queries[member], query_scale<kDim>());
            head.store(args.y + first_result + member * kDim);
        } else {
            head.store_f16(shared.fresh_key), head.store_f16(key_rows[position]);
        }
    }
    if (from_last < kDim)
        at<uint16_t>(value_rows[position] + 2 * from_last) = uint16_t(pack_f16(fresh_value, 0));
    __syncthreads();

    if (kTile * warp <= position) keys.score(shared);
    const int column = kTile * warp + lane_index() % 4 * 4;
    const auto member = [](int i) { return lane_index() / 4 + 8 * i; };
    const auto has_result = [&](int i) { return column < kDim && member(i) < group; };
    const Values values(value_rows, kTile * warp < kDim ? position : -1);
    float4 gates[2] = {}, results[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        if (has_result(i)) gates[i] = at<float4>(q_gate + (2 * member(i) + 1) * kDim + column);
    }
    __syncthreads();

    if (warp < group) weigh(shared.floats[warp], position, shared.weights.rows[warp]);
    __syncthreads();

    values.average(shared.weights, results);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        if (has_result(i))
            at<float4>(y + first_result + member(i) * kDim + column) =
                results[i] * sigmoid(gates[i]);
    }
}

}  // namespace

void attend_first_page(const RopeArgs& args, float* y, void* stream) {
    AttentionWidths::dispatch(args.heads.dim, [&](auto dim) {
        const Grid grid{dim3(args.heads.n_kv, args.n_seqs), kThreads, sizeof(Shared<dim()>)};
        launch(first_page<dim()>, grid, stream, args, Frequencies(args.heads), y);
    });
}

}  // namespace qn::cuda
