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
static_assert(kWarps == kTile, "a warp for each query head");

template <int kDim>
struct Shared {
    // The gaps spread rows over the banks.
    alignas(16) __half queries[kTile][kDim + 32], fresh_key[kDim];
    alignas(16) float floats[kWarps][kPageTokens + 8];  // a warp's head, and then a head's scores
    HalfTile<kTile, kPageTokens> weights;
    HalfTile<kPageTokens, kDim> values;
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

// Those of earlier tokens, and zeros to the end of the last tile.
template <int kDim>
__device__ __forceinline__ void fetch_values(const PageRows& rows, int position,
                                             HalfTile<kPageTokens, kDim>& values) {
    constexpr int kUnits = kDim / 8;
    const int column = threadIdx.x % kUnits * 8;
#pragma unroll 1
    for (int key = threadIdx.x / kUnits; key <= (position | (kTile - 1));
         key += kThreads / kUnits) {
        if (key != position)
            cp_async(&values.rows[key][column], rows[key] + 2 * column, key < position);
    }
    cp_async_commit();
}

// Of a warp's 16 elements, as the two results of mma_16x16().
template <int kDim>
__device__ __forceinline__ void average(const Shared<kDim>& shared, int position,
                                        float (&results)[2][4]) {
    constexpr uint32_t kOnes = 0x3c003c00;
    float sums[4] = {};
#pragma unroll 2
    for (int key = 0; key <= position; key += kTile) {
        uint32_t left[4], right[4];
        shared.weights.load_left(left, 0, key);
        shared.values.load_right(right, key, kTile * warp_index());
        mma_16x16(results, left, right);
        mma_f16(sums, left, kOnes, kOnes);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) results[i / 4][i % 4] *= fast_reciprocal(sums[i & 2]);
}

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

// Code that runs once is slow to load. So with time to spare, a block rehearses before its wait: on
// whatever the inputs hold, past L1, and without storing anything.
template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    first_page(const RopeArgs args, const __grid_constant__ Frequencies frequencies, float* y,
               bool rehearses) {
    static_assert(kDim <= kPageTokens);
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    start_next_grid();
    const int kv_head = blockIdx.x, seq = blockIdx.y, warp = warp_index();
    const int position = args.positions[seq], group = args.group();
    const int64_t first_result = (int64_t(seq) * args.heads.n_query + kv_head * group) * kDim;
    const float* const q_gate = args.q_gate[seq] + kv_head * group * 2 * kDim;
    const PageRows key_rows(args.keys, kDim), value_rows(args.values, kDim);
    const Rotation rotation(frequencies, position);
    Keys<kDim> keys(key_rows, position);
    fetch_values(value_rows, position, shared.values);

    // A lane has two pairs of elements of each of two heads.
    const auto member_of = [](int pair) { return lane_index() / 4 + pair % 2 * 8; };
    const auto column_of = [&](int pair) {
        return kTile * warp + pair / 2 * 8 + lane_index() % 4 * 2;
    };
    const auto has = [&](int pair) { return kTile * warp < kDim && member_of(pair) < group; };
    const int from_last = kThreads - 1 - int(threadIdx.x);
#pragma unroll 1
    for (int rounds_left = rehearses; rounds_left >= 0; --rounds_left) {
        const bool is_real = opaque(rounds_left) == 0;
        if (is_real) wait_for_inputs();
        const float value =
            from_last < kDim ? load_relaxed(args.v[seq] + kv_head * kDim + from_last) : 0;
        float2 gates[4] = {};
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const float* const gate = q_gate + (2 * member_of(pair) + 1) * kDim + column_of(pair);
            if (has(pair)) gates[pair] = {load_relaxed(gate), load_relaxed(gate + 1)};
        }
#pragma unroll 1
        for (int member = warp; member <= group; member += kWarps) {  // and then the key
            const bool is_query = member < group;
            auto head = Head<kDim>::template load<true>(is_query ? q_gate + member * 2 * kDim
                                                                 : args.k[seq] + kv_head * kDim);
            rotation.norm_and_turn(head, Head<kDim>::load(is_query ? args.q_norm : args.k_norm),
                                   is_query ? args.q_eps : args.k_eps, shared.floats[warp]);
            head.store_f16(is_query ? shared.queries[member] : shared.fresh_key,
                           is_query ? query_scale<kDim>() : 1);
            if (is_real)
                is_query ? head.store(args.y + first_result + member * kDim)
                         : head.store_f16(key_rows[position]);
        }
        if (from_last < kDim) {
            const uint16_t half = uint16_t(pack_f16(value, 0));
            at<uint16_t>(&shared.values.rows[position][from_last]) = half;
            if (is_real) at<uint16_t>(value_rows[position] + 2 * from_last) = half;
        }
        __syncthreads();

        if (kTile * warp <= position) keys.score(shared);
        __syncthreads();

        if (warp < group) weigh(shared.floats[warp], position, shared.weights.rows[warp]);
        cp_async_wait();
        __syncthreads();

        float results[2][4] = {};
        if (kTile * warp < kDim) average(shared, position, results);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const float* const own = results[pair / 2] + pair % 2 * 2;
            const float2 gated{own[0] * sigmoid(gates[pair].x), own[1] * sigmoid(gates[pair].y)};
            if (is_real && has(pair))
                at<float2>(y + first_result + member_of(pair) * kDim + column_of(pair)) = gated;
        }
        if (!is_real) __syncthreads();
    }
}

}  // namespace

bool suits_first_page(const AttentionHeads& heads) {
    size_t bytes = 0;
    AttentionWidths::dispatch(heads.dim, [&](auto dim) { bytes = sizeof(Shared<dim()>); });
    return heads.n_query <= kTile * heads.n_kv && bytes <= current_gpu().shared_bytes;
}

int first_page_early_blocks(const CachedTokens& tokens) {
    const Gpu& gpu = current_gpu();
    const int n_blocks = tokens.heads.n_kv;
    return gpu.has_early_launch && tokens.n_seqs == 1 && n_blocks <= gpu.n_sms / 32 ? n_blocks : 0;
}

void attend_first_page(const RopeArgs& args, float* y, void* stream) {
    AttentionWidths::dispatch(args.heads.dim, [&](auto dim) {
        const Grid grid{dim3(args.heads.n_kv, args.n_seqs), kThreads, sizeof(Shared<dim()>)};
        launch(first_page<dim()>, grid, stream, args, Frequencies(args.heads), y,
               first_page_early_blocks(args) > 0);
    });
}

}  // namespace qn::cuda
