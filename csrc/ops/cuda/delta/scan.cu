// The sequential part of the chunked delta rule.
//
// The state's value columns are independent, so a warp takes 16 of them and keeps its part of S^T
// in accumulators from the first token to the last. Every product is transposed, which makes each
// result the next one's left operand: these warps never exchange anything. Further warps only
// fetch.
#include "ops/cuda/delta/chunks.h"
#include "ops/cuda/delta/units.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kFetchThreads = 2 * kWarp;
constexpr int kTokenTiles = kChunkTokens / 8;

constexpr int kScanWarps = 2;

// Value is float for the rule alone, and __half for the net.
template <class Value>
constexpr bool kIsNet = std::is_same_v<Value, __half>;

template <int kDim, class Value>
struct Stage {
    static constexpr int kColumns = kWarpColumns * kScanWarps;
    HalfTile<kChunkTokens, kDim> qk[2];
    ChunkMatrices matrices;
    Value v[kChunkTokens][kColumns + 16 / sizeof(Value)];
};

// A block's columns of V or O, in one sequence.
template <class Value>
struct Columns {
    Value* data;
    int64_t stride;
};

__device__ __forceinline__ float2 load_pair(const float* p) { return at<float2>(p); }
__device__ __forceinline__ float2 load_pair(const __half* p) { return unpack_f16(at<uint32_t>(p)); }
__device__ __forceinline__ void store_pair(float* p, float x, float y) { at<float2>(p) = {x, y}; }
__device__ __forceinline__ void store_pair(__half* p, float x, float y) {
    at<uint32_t>(p) = pack_f16(x, y);
}

template <int kDim, class Value>
__device__ __forceinline__ void fetch(Stage<kDim, Value>& stage, int thread, const __half* qk,
                                      const ChunkMatrices& matrices, Columns<const Value> v,
                                      int n_tokens) {
    constexpr int kPerRow = kDim / 8, kRowsAtOnce = kFetchThreads / kPerRow;
#pragma unroll
    for (int row = 0; row < 2 * kChunkTokens; row += kRowsAtOnce) {
        cp_async(&stage.qk[row / kChunkTokens]
                      .rows[row % kChunkTokens + thread / kPerRow][thread % kPerRow * 8],
                 qk + row * kDim + thread * 8);
    }
#pragma unroll
    for (int first = 0; first < int(sizeof(ChunkMatrices)); first += 16 * kFetchThreads) {
        const int byte = first + 16 * thread;
        if (byte >= int(sizeof(ChunkMatrices))) break;
        cp_async(reinterpret_cast<char*>(&stage.matrices) + byte,
                 reinterpret_cast<const char*>(&matrices) + byte);
    }
    constexpr int kPerCopy = 16 / sizeof(Value), kCopies = Stage<kDim, Value>::kColumns / kPerCopy;
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += kFetchThreads / kCopies) {
        const int token = first + thread / kCopies, column = thread % kCopies * kPerCopy;
        cp_async(&stage.v[token][column], v.data + min(token, n_tokens - 1) * v.stride + column,
                 token < n_tokens);
    }
}

// sums += left triangle
__device__ __forceinline__ void multiply(float (&sums)[kTokenTiles][4],
                                         const uint32_t (&left)[2][4], const Triangle& triangle) {
#pragma unroll
    for (int tile = 0; tile < 3; ++tile) {
        uint32_t right[4];
        ldmatrix_trans(right, triangle.tiles[tile][lane_index() / 16][lane_index() % 16]);
        mma_16x16(sums + (tile ? 2 : 0), left[tile / 2], right);
    }
}

// sums += state tokens^T
template <int kDim>
__device__ __forceinline__ void recall(float (&sums)[kTokenTiles][4],
                                       const uint32_t (&state)[kDim / 16][4],
                                       const HalfTile<kChunkTokens, kDim>& tokens) {
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
#pragma unroll
        for (int token = 0; token < kChunkTokens; token += 16) {
            uint32_t right[4];
            tokens.load_right_transposed(right, token, d);
            mma_16x16(sums + token / 8, state[d / 16], right);
        }
    }
}

__device__ __forceinline__ void scale_tokens(float (&x)[kTokenTiles][4], const float* factors,
                                             float common = 1) {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
        float2 f = at<float2>(factors + 8 * i + lane_index() % 4 * 2);
        f.x *= common, f.y *= common;
        x[i][0] *= f.x, x[i][1] *= f.y, x[i][2] *= f.x, x[i][3] *= f.y;
    }
}

// Advances the state by one chunk. A lane's two rows of every result are the value columns `column`
// and `column + 1`, so that it reads and writes them as a pair. The state and o are
// counted in `unit`, which follows the largest value so far.
template <int kDim, class Value>
__device__ __forceinline__ void advance(float (&state)[kDim / 8][4], float (&o)[kTokenTiles][4],
                                        float& unit, const Stage<kDim, Value>& stage, int column) {
    const ChunkMatrices& matrices = stage.matrices;
    uint32_t entry[kDim / 16][4], left[2][4];
    to_left_operands(entry, state);

    float2 v[2 * kTokenTiles];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
        v[i] = load_pair(&stage.v[i / 2 * 8 + lane_index() % 4 * 2 + i % 2][column]);
        largest = fmaxf(largest, fmaxf(fabsf(v[i].x), fabsf(v[i].y)));
    }
    const float value_unit = kIsNet<Value> ? matrices.value_unit : 1.f, old_unit = unit;
    unit = fmaxf(unit, kIsNet<Value> ? value_unit : warp_unit(largest));
    const float from_values = value_unit * per_unit(unit), from_entry = old_unit * per_unit(unit);

    float error[kTokenTiles][4] = {}, u[kTokenTiles][4] = {};
    recall<kDim>(error, entry, stage.qk[1]);
    recall<kDim>(o, entry, stage.qk[0]);
    scale_tokens(error, matrices.from_start, from_entry);
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
        error[i / 2][i % 2] = v[i].x * from_values - error[i / 2][i % 2];
        error[i / 2][i % 2 + 2] = v[i].y * from_values - error[i / 2][i % 2 + 2];
    }
    to_left_operands(left, error);
    multiply(u, left, matrices.t);

    const float decay = matrices.from_start[kChunkTokens - 1] * from_entry;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) state[i / 4][i % 4] *= decay;
    scale_tokens(o, matrices.from_start, from_entry);
    to_left_operands(left, u);
    multiply(o, left, matrices.p);

    scale_tokens(u, matrices.to_end);
    to_left_operands(left, u);
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 16) {
#pragma unroll
        for (int d = 0; d < kDim; d += 16) {
            uint32_t right[4];
            stage.qk[1].load_right(right, token, d);
            mma_16x16(state + d / 8, left[token / 16], right);
        }
    }
}

template <int kDim, class Value, int kStages>
__global__ void __launch_bounds__(kScanWarps* kWarp + kFetchThreads, 1)
    scan(const DeltaArgs args, const Chunks chunks, Columns<const Value> v, Columns<Value> out) {
    constexpr int kColumns = Stage<kDim, Value>::kColumns;
    auto* const stages = dynamic_shared<Stage<kDim, Value>>();
    const DeltaHeads& heads = args.heads;
    const int first_column = blockIdx.x * kColumns, head = first_column / kDim;
    const int64_t seq = blockIdx.y;
    v.data += seq * args.n_tokens * v.stride + first_column;
    out.data += seq * args.n_tokens * out.stride + first_column;
    start_next_grid();

    if (warp_index() >= kScanWarps) {
        constexpr int kQkSize = 2 * kChunkTokens * kDim;
        const __half* qk =
            chunks.qk + (seq * heads.n_key + heads.key_head(head)) * chunks.count * kQkSize;
        const ChunkMatrices* matrices =
            chunks.matrices + (seq * heads.n_value + head) * chunks.count;
        wait_for_inputs();
        for (int chunk = 0; chunk < chunks.count + kStages - 1; ++chunk) {
            if (chunk >= kStages - 1) {
                cp_async_wait<kStages - 2>();
                __syncthreads();  // hands over the oldest stage, and takes back the one before it
            }
            if (chunk < chunks.count) {
                fetch(stages[chunk % kStages], threadIdx.x - kScanWarps * kWarp,
                      qk + int64_t(chunk) * kQkSize, matrices[chunk],
                      {v.data + chunk * kChunkTokens * v.stride, v.stride},
                      args.n_tokens - chunk * kChunkTokens);
            }
            cp_async_commit();
        }
        return;
    }

    const int column = kWarpColumns * warp_index() + lane_index() / 4 * 2,
              pair = lane_index() % 4 * 2;
    float* const rows =
        args.state + (seq * heads.value_width() + first_column + column) * kDim + pair;
    float state[kDim / 8][4], largest = 0;
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
        const float2 x = load_pair(rows + i % 2 * kDim + i / 2 * 8);
        state[i / 2][i % 2 * 2] = x.x, state[i / 2][i % 2 * 2 + 1] = x.y;
        largest = fmaxf(largest, fmaxf(fabsf(x.x), fabsf(x.y)));
    }
    float unit = warp_unit(largest);
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) state[i / 4][i % 4] *= per_unit(unit);
    const int n_units = heads.value_width() / kWarpColumns;
    float* const units =
        chunks.output_units + seq * chunks.count * n_units + blockIdx.x * kScanWarps + warp_index();

    wait_for_inputs();
    Value* y = out.data + pair * out.stride + column;
    const int stride = int(out.stride);
    for (int chunk = 0; chunk < chunks.count; ++chunk, y += kChunkTokens * stride) {
        __syncthreads();
        float o[kTokenTiles][4] = {};
        advance(state, o, unit, stages[chunk % kStages], column);
        if (kIsNet<Value> && lane_index() == 0) units[chunk * n_units] = unit;
        const float scale = kIsNet<Value> ? 1.f : args.scale * unit;
        const int n_left = args.n_tokens - chunk * kChunkTokens - pair;
#pragma unroll
        for (int i = 0; i < 2 * kTokenTiles; ++i) {
            const int token = i / 2 * 8 + i % 2;
            if (token < n_left)
                store_pair(y + token * stride, scale * o[i / 2][i % 2],
                           scale * o[i / 2][i % 2 + 2]);
        }
    }
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
        store_pair(rows + i % 2 * kDim + i / 2 * 8, unit * state[i / 2][i % 2 * 2],
                   unit * state[i / 2][i % 2 * 2 + 1]);
    }
}

template <int kDim, class Value, int kStages = 4>
void launch_scan(const DeltaArgs& args, const Chunks& chunks, Columns<const Value> v, Value* out,
                 void* stream) {
    constexpr size_t kBytes = kStages * sizeof(Stage<kDim, Value>);
    if constexpr (kBytes > kPortableSharedBytes) {
        if (kBytes > current_gpu().shared_bytes) {
            return launch_scan<kDim, Value, kStages - 1>(args, chunks, v, out, stream);
        }
    }
    const int width = args.heads.value_width();
    const Grid grid{dim3(width / Stage<kDim, Value>::kColumns, args.n_seqs),
                    kScanWarps * kWarp + kFetchThreads, kBytes};
    launch(scan<kDim, Value, kStages>, grid, stream, args, chunks, v, Columns<Value>{out, width});
}

}  // namespace

void scan_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        if (args.is_net) {
            launch_scan<dim(), __half>(args, chunks, {chunks.values, args.heads.value_width()},
                                       chunks.values, stream);
        } else {
            launch_scan<dim(), float>(args, chunks, {args.v.data, args.v.stride}, args.y, stream);
        }
    });
}

}  // namespace qn::cuda
