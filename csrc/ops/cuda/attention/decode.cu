// Attention for one token of each sequence.
//
// Every warp streams tiles of 16 keys on its own, for up to eight query heads of one KV head. The
// products are transposed, so that keys fill the 16 rows of an mma and the heads its 8 columns.
// Tiles are dealt round-robin over warps and splits, which balances any true length below
// n_kv.
#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/attention/q8.cuh"
#include "ops/cuda/attention/softmax.cuh"
#include "ops/cuda/fragments.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kTileKeys = 16, kWarps = kDecodeKeys / kTileKeys, kThreads = kWarps * kWarp;
static_assert(kPageTokens % kTileKeys == 0);

template <int kDim>
using Tile = HalfTile<kTileKeys, kDim>;

template <int kDim>
struct Shared {
    union {
        Tile<kDim> tiles[2];  // keys and values
        float output[kDecodeHeads][kDim + 4];
    } warps[kWarps];
    HalfTile<kDecodeHeads, kDim> q;
    float largest[kWarps][kDecodeHeads], sum[kWarps][kDecodeHeads];
};

// One KV head's keys or values, on their way into a warp's tile.
template <int kDim>
struct Stream {
    Tile<kDim>& tile;
    int64_t offset;  // of the head's first row, in a page
    int row_bytes;
    bool is_q8;

    __device__ Stream(Tile<kDim>& tile, const CacheRows& cache, int kv_head)
        : tile(tile),
          offset(cache.head(0, kv_head, kDim)),
          row_bytes(int(cache.row_bytes)),
          is_q8(cache.is_q8) {}

    __device__ const char* find(const char* page, unsigned key) const {
        return page + offset + key % kPageTokens * row_bytes;
    }

    __device__ void prefetch(const char* page, int first_key) const {
        const char* row = find(page, first_key + lane_index() / 2);
        const int bytes = is_q8 ? kDim / 32 * sizeof(Q8Block) : 2 * kDim;
        for (int i = lane_index() % 2 * 64; i < bytes; i += 128) prefetch_l2(row + i);
    }

    // Each fetch commits one group of copies, which is empty unless `wanted`.
    __device__ void fetch(const char* page, int first_key, bool wanted,
                          int skipped_row = kTileKeys) const {
        if (wanted && is_q8) copy<kDim / 16, 17>(find(page, first_key), skipped_row);
        if (wanted && !is_q8) copy<16, kDim / 8>(find(page, first_key), skipped_row);
        cp_async_commit();
    }

    // F16 only.
    __device__ void fetch_row(const char* page, int first_key, int row) const {
        const char* const from = find(page, first_key + row);
        if (8 * lane_index() < kDim)
            cp_async(&tile.rows[row][8 * lane_index()], from + 16 * lane_index());
        cp_async_commit();
    }

    // Waits for all groups but the newest, which belongs to the other stream.
    __device__ void receive() const {
        cp_async_wait<1>();
        __syncwarp();
        if (is_q8) expand();
    }

private:
    template <int kBytes, int kPerRow>
    __device__ void copy(const char* first, unsigned skipped_row) const {
#pragma unroll
        for (int done = 0; done < kTileKeys * kPerRow; done += kWarp) {
            const unsigned i = done + lane_index(), row = i / kPerRow, byte = i % kPerRow * kBytes;
            if (row < kTileKeys && row != skipped_row) {
                cp_async<kBytes>(tile.rows[row] + byte / 2, first + (row * row_bytes + byte));
            }
        }
    }

    // In place. A lane takes two blocks at a time, which are 17 whole words. The rows' far ends go
    // first, as their halves overwrite no code that is still unread.
    __device__ void expand() const {
        __half* const row = tile.rows[lane_index() % kTileKeys];
#pragma unroll
        for (int first = kDim == 256 ? 2 : 0; first >= 0; first -= 2) {
            const int pair = min(first + lane_index() / kTileKeys, kDim / 64 - 1);
            uint32_t words[17];
#pragma unroll
            for (int i = 0; i < 17; ++i) words[i] = at<uint32_t>(row + 34 * pair + 2 * i);
            __syncwarp();
            const auto four = [&](int i) {
                return i < 8
                           ? expand_codes(__funnelshift_r(words[i], words[i + 1], 16),
                                          __ushort_as_half(uint16_t(words[0])))
                           : expand_codes(words[i + 1], __ushort_as_half(uint16_t(words[8] >> 16)));
            };
            if (kDim == 64 && lane_index() >= kTileKeys) break;
#pragma unroll
            for (int i = 0; i < 16; i += 2) {
                const uint2 low = four(i), high = four(i + 1);
                at<uint4>(row + 64 * pair + 4 * i) = {low.x, low.y, high.x, high.y};
            }
        }
        __syncwarp();
    }
};

// A warp's running softmax and O^T. Element i of any result belongs to head 2 (lane % 4) + i % 2.
template <int kDim>
struct Accumulator {
    float o[kDim / 16][4] = {}, largest[2] = {kNoScore, kNoScore}, sum[2] = {};
    uint32_t weights[2];

    __device__ void score(const Tile<kDim>& keys, const uint32_t (&q)[kDim / 32][4], int n_keys) {
        float parts[4][4] = {};  // four short chains of mma, instead of one long one
#pragma unroll
        for (int i = 0; i < kDim / 16; ++i) {
            uint32_t left[4];
            keys.load_left(left, 0, 16 * i);
            mma_f16(parts[i % 4], left, q[i / 2][i % 2 * 2], q[i / 2][i % 2 * 2 + 1]);
        }
        float s[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const bool is_visible = lane_index() / 4 + i / 2 * 8 < n_keys;
            s[i] =
                is_visible ? (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]) : -INFINITY;
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            float top = fmaxf(largest[h], fmaxf(s[h], s[h + 2]));
#pragma unroll
            for (int step = 4; step < kWarp; step *= 2)
                top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
            const float shrink = fast_exp2(largest[h] - top);
            largest[h] = top;
            s[h] = fast_exp2(s[h] - top), s[h + 2] = fast_exp2(s[h + 2] - top);
            sum[h] = sum[h] * shrink + s[h] + s[h + 2];
#pragma unroll
            for (int i = 0; i < kDim / 16; ++i) o[i][h] *= shrink, o[i][h + 2] *= shrink;
        }
        weights[0] = movmatrix(pack_f16(s[0], s[1]));
        weights[1] = movmatrix(pack_f16(s[2], s[3]));
    }

    __device__ void add(const Tile<kDim>& values) {
#pragma unroll
        for (int i = 0; i < kDim / 16; ++i) {
            uint32_t left[4];
            values.load_left_transposed(left, 0, 16 * i);
            mma_f16(o[i], left, weights[0], weights[1]);
        }
    }

    __device__ void publish(Shared<kDim>& shared) {
        const int warp = warp_index(), lane = lane_index();
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int head = lane % 4 * 2 + h;
#pragma unroll
            for (int step = 4; step < kWarp; step *= 2)
                sum[h] += __shfl_xor_sync(kAllLanes, sum[h], step);
            if (lane < 4) shared.largest[warp][head] = largest[h], shared.sum[warp][head] = sum[h];
#pragma unroll
            for (int i = 0; i < kDim / 8; ++i) {
                shared.warps[warp].output[head][8 * i + lane / 4] = o[i / 2][i % 2 * 2 + h];
            }
        }
    }
};

template <int kDim>
__global__ void __launch_bounds__(kThreads) decode(const AttentionArgs args, const Splits splits) {
    // Outside the loop over keys, a thread serves a few runs of four elements of one head.
    constexpr int kThreadsPerHead =
        kThreads / kDecodeHeads < kDim / 4 ? kThreads / kDecodeHeads : kDim / 4;
    constexpr int kRunStride = 4 * kThreadsPerHead, kRuns = kDim / kRunStride;
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    start_next_grid();
    const int kv_head = blockIdx.x % args.heads.n_kv, split = blockIdx.y, seq = blockIdx.z;
    const int slot = threadIdx.x / kThreadsPerHead % kDecodeHeads,
              column = threadIdx.x % kThreadsPerHead * 4;
    const int member = blockIdx.x / args.heads.n_kv * kDecodeHeads + slot;
    const int head = kv_head * args.group() + min(member, args.group() - 1);

    const int length = args.positions[seq] + 1, key_step = splits.count * kDecodeKeys;
    int key = split * kDecodeKeys + warp_index() * kTileKeys;
    const Stream<kDim> keys(shared.warps[warp_index()].tiles[0], args.keys, kv_head);
    const Stream<kDim> values(shared.warps[warp_index()].tiles[1], args.values, kv_head);
    const char* page = args.keys.page(seq, key);

    // Rows that earlier steps wrote need not wait, and a lone fresh row can follow on its own.
    // Narrower copies than F16's go through L1, where a neighbour's could leave part of it stale.
    const int last_row = length - 1 - key;
    const bool skips_fresh_row = args.n_fresh == 1 && !keys.is_q8 && !values.is_q8;
    const bool is_early = last_row >= (skips_fresh_row ? 0 : kTileKeys - 1 + args.n_fresh);
    if (is_early) keys.fetch(page, key, true, last_row), values.fetch(page, key, true, last_row);
    if (splits.count == 1) {
        for (int ahead = key + key_step; ahead < min(length, kPageTokens); ahead += key_step) {
            keys.prefetch(page, ahead), values.prefetch(page, ahead);
        }
    }
    wait_for_inputs();
    float4 query[kRuns], gate[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
        query[i] = at<float4>(args.q[seq] + head * kDim + column + i * kRunStride);
        if (splits.count == 1) gate[i] = at<float4>(args.gate(seq, head) + column + i * kRunStride);
    }
    if (!is_early) {
        keys.fetch(page, key, key < length), values.fetch(page, key, key < length);
    } else if (last_row < kTileKeys) {
        keys.fetch_row(page, key, last_row), values.fetch_row(page, key, last_row);
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
        store_f16(&shared.q.rows[slot][column + i * kRunStride], query[i] * query_scale<kDim>());
    }
    __syncthreads();
    uint32_t q[kDim / 32][4];
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i)
        ldmatrix(q[i], &shared.q.rows[lane_index() % 8][32 * i + lane_index() / 8 * 8]);

    Accumulator<kDim> accumulator;
    for (; key < length; key += key_step) {
        const int next = key + key_step;
        page = args.keys.page(seq, min(next, length - 1));
        keys.receive();
        accumulator.score(keys.tile, q, length - key);
        __syncwarp();
        keys.fetch(page, next, next < length);
        values.receive();
        accumulator.add(values.tile);
        __syncwarp();
        values.fetch(page, next, next < length);
    }
    accumulator.publish(shared);
    __syncthreads();

    if (member >= args.group()) return;
    float largest = kNoScore, sum = 0;
    float4 o[kRuns] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) largest = fmaxf(largest, shared.largest[warp][slot]);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
        const float weight = fast_exp2(shared.largest[warp][slot] - largest);
        sum += weight * shared.sum[warp][slot];
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
            o[i] = o[i] +
                   at<float4>(&shared.warps[warp].output[slot][column + i * kRunStride]) * weight;
        }
    }
    const int64_t row = split * args.n_rows() + seq * args.heads.n_query + head;
    float* const out = (splits.count == 1 ? args.y : splits.outputs) + row * kDim + column;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
        o[i] = o[i] * inverse_sum(sum);
        at<float4>(out + i * kRunStride) = splits.count == 1 ? o[i] * sigmoid(gate[i]) : o[i];
    }
    if (splits.count > 1 && column == 0) splits.log_sums[row] = largest + log2f(sum);
}

}  // namespace

void attend_decode(const AttentionArgs& args, const Splits& splits, void* stream) {
    const dim3 blocks(args.heads.n_kv * ceil_div(args.group(), kDecodeHeads), splits.count,
                      args.n_seqs);
    AttentionWidths::dispatch(args.heads.dim, [&](auto dim) {
        launch(decode<dim()>, {blocks, kThreads, sizeof(Shared<dim()>)}, stream, args, splits);
    });
}

}  // namespace qn::cuda
