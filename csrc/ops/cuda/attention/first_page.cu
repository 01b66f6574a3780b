// Both ops of an attention layer, for short spans whose contexts are within a page.
//
// So little work takes as long as the longest chain of one warp's instructions. A block takes one
// KV head of one token, and each stage is spread over its warps in another way: RoPE and the
// softmax by head, the scores by key, and the values by element. Query heads are the 16 rows of
// every mma. Those beyond the group hold anything, which stays in their own results.
//
// Blocks do not wait for each other, so each makes for itself the keys and values of its span's
// earlier tokens: the fresh ones.
#include "ops/cuda/attention/attention.h"
#include "ops/cuda/attention/rope.cuh"
#include "ops/cuda/attention/softmax.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kTile = 16, kWarps = kPageTokens / kTile, kThreads = kWarps * kWarp;
static_assert(kWarps == kTile && kWarps == 2 * kShortSpan, "a warp for each query, and fresh row");

template <int kDim>
struct Shared {
    // The gaps spread rows over the banks.
    alignas(16) __half queries[kTile][kDim + 32], fresh_keys[kShortSpan][kDim];
    alignas(16) float floats[kWarps][kPageTokens + 8];  // a warp's head, and then a head's scores
    alignas(16) float gates[kTile][kDim + 8];
    HalfTile<kTile, kPageTokens> weights;
    HalfTile<kPageTokens, kDim> values;
};

// What a block's token attends to.
struct Context {
    // Only the rows of one span write to the same page.
    __device__ __forceinline__ explicit Context(const CachedTokens& tokens)
        : position(tokens.positions[blockIdx.y]) {
        const int other = int(blockIdx.y) - lane_index();
        const bool is_of_span =
            other >= 0 && tokens.keys.page(other, 0) == tokens.keys.page(blockIdx.y, 0);
        n_old = position + 1 - __popc(__ballot_sync(kAllLanes, is_of_span));
    }

    __device__ int n_fresh() const { return position + 1 - n_old; }
    __device__ bool is_fresh(int key) const { return key >= n_old && key <= position; }

    int position, n_old;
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
    __device__ __forceinline__ Keys(const PageRows& rows, Context context) : context_(context) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int i = 0; i < kDim / 32; ++i) {
                runs_[half][i] = key(half) < context.n_old
                                     ? load_once(rows[key(half)] + 2 * column(i))
                                     : uint4{};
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
                if (context_.is_fresh(key(half)))
                    run = at<uint4>(shared.fresh_keys[key(half) - context_.n_old] + column(i));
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

    const Context context_;
    uint4 runs_[2][kDim / 32];
};

// The old ones, and zeros to the end of the last tile.
template <int kDim>
__device__ __forceinline__ void fetch_values(const PageRows& rows, Context context,
                                             HalfTile<kPageTokens, kDim>& values) {
    constexpr int kUnits = kDim / 8;
    const int column = threadIdx.x % kUnits * 8;
#pragma unroll 1
    for (int key = threadIdx.x / kUnits; key <= (context.position | (kTile - 1));
         key += kThreads / kUnits) {
        if (!context.is_fresh(key))
            cp_async(&values.rows[key][column], rows[key] + 2 * column, key < context.n_old);
    }
    cp_async_commit();
}

// A warp's 16 elements of the first n_heads results.
template <int kDim>
__device__ __forceinline__ void finish(const Shared<kDim>& shared, int position, int n_heads,
                                       float* y) {
    constexpr uint32_t kOnes = 0x3c003c00;
    float results[2][4] = {}, sums[4] = {};
#pragma unroll 2
    for (int key = 0; key <= position; key += kTile) {
        uint32_t left[4], right[4];
        shared.weights.load_left(left, 0, key);
        shared.values.load_right(right, key, kTile * warp_index());
        mma_16x16(results, left, right);
        mma_f16(sums, left, kOnes, kOnes);
    }
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const int head = lane_index() / 4 + i % 4 * 4,
                  column = kTile * warp_index() + i / 4 * 8 + lane_index() % 4 * 2;
        const float2 gates = at<float2>(&shared.gates[head][column]);
        const float *const own = results[i / 4] + i % 4, factor = fast_reciprocal(sums[i % 4]);
        const float2 result{own[0] * factor * sigmoid(gates.x), own[1] * factor * sigmoid(gates.y)};
        if (head < n_heads) at<float2>(y + head * kDim + column) = result;
    }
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
    const Context context(args);
    const int position = context.position, group = args.group();
    const int64_t first_result = (int64_t(seq) * args.heads.n_query + kv_head * group) * kDim;
    const float* const q_gate = args.q_gate[seq] + kv_head * group * 2 * kDim;
    const PageRows key_rows(args.keys, kDim), value_rows(args.values, kDim);
    Keys<kDim> keys(key_rows, context);
    fetch_values(value_rows, context, shared.values);

    // After the queries, warps take the fresh keys and values in turn.
    const int turn = (warp + kWarps - group) % kWarps, fresh = position - turn / 2;
    const bool takes_value = turn % 2;
    const float* const fresh_input =
        (takes_value ? args.v : args.k)[seq - turn / 2] + kv_head * kDim;
    const auto rotation = Rotation::of(frequencies, position),
               fresh_rotation = Rotation::of(frequencies, fresh);

#pragma unroll 1
    for (int rounds_left = rehearses; rounds_left >= 0; --rounds_left) {
        const bool is_real = opaque(rounds_left) == 0;
        if (is_real) wait_for_inputs();
#pragma unroll 1
        for (int i = 4 * lane_index(); warp < group && i < kDim; i += 4 * kWarp)
            cp_async(&shared.gates[warp][i], q_gate + (2 * warp + 1) * kDim + i);
        cp_async_commit();
#pragma unroll 1
        for (int item = warp; item < group + 2 * context.n_fresh(); item += kWarps) {
            const bool is_query = item < group, is_key = !is_query && !takes_value;
            auto head =
                Head<kDim>::template load<true>(is_query ? q_gate + item * 2 * kDim : fresh_input);
            if (is_query || is_key) {
                const Rotation own = is_query ? rotation : fresh_rotation;
                own.norm_and_turn(frequencies, head,
                                  Head<kDim>::load(is_query ? args.q_norm : args.k_norm),
                                  is_query ? args.q_eps : args.k_eps, shared.floats[warp]);
            }
            head.store_f16(is_query ? shared.queries[item]
                           : is_key ? shared.fresh_keys[fresh - context.n_old]
                                    : shared.values.rows[fresh],
                           is_query ? query_scale<kDim>() : 1);
            if (is_real && is_query) head.store(args.y + first_result + item * kDim);
            if (is_real && !is_query && fresh == position)
                head.store_f16((is_key ? key_rows : value_rows)[position]);
        }
        __syncthreads();

        if (kTile * warp <= position) keys.score(shared);
        __syncthreads();

        if (warp < group) weigh(shared.floats[warp], position, shared.weights.rows[warp]);
        cp_async_wait();
        __syncthreads();

        if (kTile * warp < kDim) finish(shared, position, is_real ? group : 0, y + first_result);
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
    const int n_blocks = tokens.heads.n_kv * tokens.n_seqs;
    return gpu.has_early_launch && n_blocks <= gpu.n_sms / 32 ? n_blocks : 0;
}

void attend_first_page(const RopeArgs& args, float* y, void* stream) {
    AttentionWidths::dispatch(args.heads.dim, [&](auto dim) {
        const Grid grid{dim3(args.heads.n_kv, args.n_seqs), kThreads, sizeof(Shared<dim()>)};
        launch(first_page<dim()>, grid, stream, args, Frequencies(args.heads), y,
               first_page_early_blocks(args) > 0);
    });
}

}  // namespace qn::cuda
