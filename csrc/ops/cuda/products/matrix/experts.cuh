// The kernel of experts.h. Decoding is most of its work, so nothing else may hold that up:
// warps fetch their own weights without a pause from one pass to the next, further warps gather the
// tokens, and no barrier spans the block.
#pragma once

#include "ops/cuda/hopper.cuh"
#include "ops/cuda/products/matrix/block.cuh"
#include "ops/cuda/products/matrix/experts.h"

namespace qn::cuda::gemm::experts {

struct alignas(16) Item {
    int expert;  // -1 for the shared one
    int first_member, n_tokens, first_pass;

    // Tokens past the last repeat it.
    __device__ int pair(const ExpertJob& job, int token) const {
        const Mixture& m = job.mixture;
        const int member = first_member + min(token, n_tokens - 1);
        return expert < 0 ? member * m.n_slots() + m.n_used : job.dispatch.members[member];
    }
};

// Shared memory holds this, the slots, the warps' weights and the codebooks.
struct Header {
    Item items[ExpertJob::kMaxItems];
    Barrier filled[ExpertJob::kMaxSlots], drained[ExpertJob::kMaxSlots];
    float input_scale;
};
static_assert(sizeof(Header) <= ExpertJob::kHeaderBytes);

template <int kTokens>
using Slot = SwizzledTile<kTokens, ExpertJob::slot_depth(kTokens)>;

__device__ __forceinline__ Header& header() { return *dynamic_shared<Header>(); }

template <int kTokens>
__device__ __forceinline__ Slot<kTokens>& slot(int index) {
    return reinterpret_cast<Slot<kTokens>*>(dynamic_shared<char>() +
                                            ExpertJob::kHeaderBytes)[index];
}

// Lists the block's items. Returns how many are the shared expert's, and how many there are.
__device__ __forceinline__ int2 list_items(const ExpertJob& job) {
    const Mixture& m = job.mixture;
    const Dispatch& d = job.dispatch;
    const int n_shared = d.n_shared_tiles * job.kinds[Mixture::kShared].tile_items;
    const int n_items = n_shared + d.counts[m.n_experts] * job.kinds[Mixture::kRouted].tile_items;
    const int number = blockIdx.x + threadIdx.x * gridDim.x;
    if (number < n_items) {
        const bool is_shared = number < n_shared;
        const ExpertJob::Kind& kind = job.kinds[is_shared ? Mixture::kShared : Mixture::kRouted];
        const int within = is_shared ? number : number - n_shared, index = within / kind.tile_items;
        const Dispatch::Tile tile =
            is_shared ? Dispatch::Tile{-1, index * d.tile_tokens} : d.tiles[index];
        const int count = is_shared ? m.input.n_tokens : d.counts[tile.expert];
        header().items[threadIdx.x] = {
            tile.expert, max(tile.expert, 0) * m.input.n_tokens + tile.first,
            min(d.tile_tokens, count - tile.first), within % kind.tile_items * kind.item_passes};
    }
    const auto mine = [](int n) {
        return uniform(int((n + gridDim.x - 1 - blockIdx.x) / gridDim.x));
    };
    return {mine(n_shared), mine(n_items)};
}

// A warp fills one slot, over and over.
template <int kTokens>
__device__ __forceinline__ void gather_tokens(const ExpertJob& job, int n_items, int index) {
    constexpr int kDepth = ExpertJob::slot_depth(kTokens), kUnits = kDepth / 8,
                  kAtOnce = kWarp / kUnits;
    const Dispatch& d = job.dispatch;
    const int lane = lane_index();
    const uint4* const inputs = &at<uint4>(job.is_up ? d.inputs : d.hidden) + lane % kUnits;
    unsigned n_fills = 0;
    for (int i = 0, step = index; i < n_items; ++i) {
        const Item& item = header().items[i];
        const ExpertJob::Kind& kind =
            job.kinds[item.expert < 0 ? Mixture::kShared : Mixture::kRouted];
        const int pass_steps = kind.n_chunks * (kChunk / kDepth), n_tokens = item.n_tokens;
        uint32_t rows[kTokens / kWarp];  // in units of 16 bytes
#pragma unroll
        for (int j = 0; j < kTokens / kWarp; ++j) {
            const uint32_t pair = item.pair(job, j * kWarp + lane);
            rows[j] = job.is_up ? pair / job.mixture.n_slots() * (pass_steps * kUnits)
                                : pair * (d.hidden_stride / 8);
        }
        for (; step < kind.item_passes * pass_steps; step += job.n_slots) {
            const uint4* const from = inputs + step % pass_steps * kUnits;
            if (n_fills > 0) header().drained[index].wait(n_fills - 1);
            ++n_fills;
#pragma unroll
            for (int j = 0; j < kTokens / kWarp; ++j) {
#pragma unroll 2
                for (int first = j * kWarp; first < min(n_tokens, (j + 1) * kWarp);
                     first += kAtOnce) {
                    const int token = first + lane / kUnits;
                    cp_async(slot<kTokens>(index).element(token, lane % kUnits * 8),
                             from + __shfl_sync(kAllLanes, rows[j], token));
                }
            }
            cp_async_commit(), cp_async_wait();
            publish_to_tensor_cores();
            __syncwarp();
            if (lane == 0) header().filled[index].arrive();
        }
        step -= kind.item_passes * pass_steps;
    }
}

// A pass's rows of gate and up are those that lie side by side in the down product's order of
// inputs.
__device__ __forceinline__ int hidden_position(int pass) {
    return pass * (ExpertJob::kPassRows / 2) + warp_index() * 8;
}

__device__ __forceinline__ int down_row(int pass) {
    return pass * ExpertJob::kPassRows + warp_index() * 16 + lane_index() / 4 * 2;
}

// A warp's weights for a run of items of one kind, fetched all its buffers but one ahead.
class WeightStream {
public:
    __device__ WeightStream(const ExpertJob& job, const ExpertJob::Kind& kind, int room,
                            int first_item, int end_item)
        : job_(job),
          kind_(kind),
          room_(room + lane_index() / 4 * kind.upper.pitch),
          pass_(first_item * kind.item_passes),
          end_pass_(end_item * kind.item_passes) {}

    template <class F>
    __device__ void start() {
#pragma unroll 1
        for (int i = 1; i < ExpertJob::n_buffers(F::kPitch); ++i) fetch<F>();
    }

    template <class F>
    __device__ void next_chunk() {
        cp_async_wait<ExpertJob::n_buffers(F::kPitch) - 2>();
        __syncwarp();
        fetch<F>();
    }

    template <class F>
    __device__ void decode_half(int expert, int quarter, int half, Weights& a) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            decode<F>(row<F>(r) + (skews_ >> 4 * r & (16 - F::kAlignment)), quarter, half,
                      &at<Codebooks>(dynamic_shared<uint8_t>() + job_.books),
                      (r ? kind_.lower : kind_.upper).scale_of(expert), r, a);
        }
    }

private:
    template <class F>
    __device__ uint8_t* row(int r) const {
        return dynamic_shared<uint8_t>() + (room_ + (16 * buffer_ + 8 * r) * F::kPitch);
    }

    // Fills the buffer that was last decoded, and turns to the oldest.
    template <class F>
    __device__ void fetch() {
        constexpr int kBuffers = ExpertJob::n_buffers(F::kPitch);
        if (n_left_ == 0 && pass_ < end_pass_) find_rows();
        if constexpr (F::kAlignment < 16) {
            const uint32_t both = (uintptr_t(rows_[0]) & 15) | (uintptr_t(rows_[1]) & 15) << 4;
            skews_ = skews_ >> 8 | both << 8 * (kBuffers - 1);
        }
        if (n_left_ > 0) {
            --n_left_;
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                stage_chunk<F::kSpan>(row<F>(r), rows_[r], lane_index() % 4 * 16, F::kSpan);
                rows_[r] += F::kChunkBytes;
            }
        }
        cp_async_commit();
        buffer_ = buffer_ == kBuffers - 1 ? 0 : buffer_ + 1;
    }

    __device__ void find_rows() {
        const int index = kind_.item_of(pass_);
        const Item& item = header().items[index];
        const int pass = item.first_pass + pass_++ - index * kind_.item_passes,
                  expert = max(item.expert, 0);
        const int upper =
            job_.is_up ? input_at(hidden_position(pass) + lane_index() / 4) : down_row(pass);
        rows_[0] = kind_.upper.row(expert, upper);
        rows_[1] = kind_.lower.row(expert, job_.is_up ? upper : upper + 1);
        n_left_ = kind_.n_chunks;
    }

    const ExpertJob& job_;
    const ExpertJob::Kind& kind_;
    const int room_;
    int pass_;  // the next to fetch
    const int end_pass_;
    const uint8_t* rows_[2] = {};
    int n_left_ = 0, buffer_ = 0;
    uint32_t skews_ = 0;  // within 16 bytes, of both rows of each buffer, oldest first
};

template <int kTokens, int kColumns = kTokens, int kHalves>
__device__ __forceinline__ void multiply(Sums<kTokens>& sums, const Weights (&a)[kHalves],
                                         const Slot<kTokens>& b, int n_tokens) {
    constexpr int kFewer = kColumns - (kColumns == 64 ? 32 : 16);
    if constexpr (kFewer >= (kTokens == kNarrowTile ? 16 : 32)) {
        if (n_tokens <= kFewer) return multiply<kTokens, kFewer>(sums, a, b, n_tokens);
    }
    const uint64_t tile = b.descriptor();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kHalves * kSlices; ++i) {
        wgmma_across<kColumns>(sums, a[i / kSlices][i % kSlices],
                               tile >> 32 << 32 | (uint32_t(tile) + b.offset(0, 16 * i)));
    }
    wgmma_commit();
    wgmma_wait<0>(sums);
}

// Where the decoding warps are in the ring of slots.
struct SlotCursor {
    int index = 0;
    unsigned round = 0;
};

template <int kTokens, class F>
__device__ __forceinline__ void run_pass(const ExpertJob& job, const ExpertJob::Kind& kind,
                                         WeightStream& weights, SlotCursor& cursor, int expert,
                                         int n_tokens, Sums<kTokens>& sums) {
    constexpr int kHalves = ExpertJob::slot_depth(kTokens) / kStep;
#pragma unroll 1
    for (int n_left = kind.upper.n_in; n_left > 0; n_left -= kChunk) {
        weights.next_chunk<F>();
#pragma unroll
        for (int half = 0; half < 2; half += kHalves) {
            Weights a[kHalves];
#pragma unroll
            for (int i = 0; i < kHalves; ++i)
                weights.decode_half<F>(expert, own_quarter<F>(lane_index(), n_left), half + i,
                                       a[i]);
#pragma unroll
            for (Weights& operands : a) settle(operands);
            header().filled[cursor.index].wait(cursor.round);
            multiply<kTokens>(sums, a, slot<kTokens>(cursor.index), n_tokens);
            if (lane_index() == 0) header().drained[cursor.index].arrive();
            if (++cursor.index == job.n_slots) cursor.index = 0, ++cursor.round;
        }
    }
}

template <int kTokens>
__device__ __forceinline__ void store_hidden(const ExpertJob& job, const Item item, int pass,
                                             int width, const Sums<kTokens>& sums) {
    const Dispatch& d = job.dispatch;
    const int lane = lane_index(), position = hidden_position(pass) + lane % 4 * 2;
    const bool is_padding = input_at(position) >= width;
    const float scale = header().input_scale;
    int pairs[kTokens / 8];
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) pairs[i] = item.pair(job, 8 * i + lane / 4);
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
        if (8 * i >= item.n_tokens) break;
        float values[2] = {swiglu(sums[i][0], sums[i][2], scale),
                           swiglu(sums[i][1], sums[i][3], scale)};
        if (fmaxf(fabsf(values[0]), fabsf(values[1])) > Dispatch::kLimit) {
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                const int token = 8 * i + lane % 4 * 2 + j;
                if (token >= item.n_tokens) break;
                values[j] = fit_hidden(d, item.pair(job, token), hidden_position(pass) + lane / 4,
                                       values[j]);
            }
        }
        const uint32_t both = movmatrix(pack_f16(values[0], values[1]));
        if (8 * i + lane / 4 < item.n_tokens) {
            at<uint32_t>(d.hidden + int64_t(pairs[i]) * d.hidden_stride + position) =
                is_padding ? 0 : both;
        }
    }
}

// Transposed, so that a lane has one token of each eight, and four of its outputs.
template <int kTokens>
__device__ __forceinline__ void store_outputs(const ExpertJob& job, const Item item, int pass,
                                              const Sums<kTokens>& sums) {
    const Dispatch& d = job.dispatch;
    const int lane = lane_index(),
              row = pass * ExpertJob::kPassRows + warp_index() * 16 + lane % 4 * 4;
    int pairs[kTokens / 8];
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) pairs[i] = item.pair(job, 8 * i + lane / 4);
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
        if (8 * i >= item.n_tokens) break;
        const uint32_t even = movmatrix(pack_f16(sums[i][0], sums[i][1])),
                       odd = movmatrix(pack_f16(sums[i][2], sums[i][3]));
        if (8 * i + lane / 4 < item.n_tokens && row < d.output_stride) {
            at<uint64_t>(d.outputs + int64_t(pairs[i]) * d.output_stride + row) =
                __byte_perm(even, odd, 0x5410) | uint64_t(__byte_perm(even, odd, 0x7632)) << 32;
        }
    }
}

template <int kTokens>
__device__ __forceinline__ void run_items(const ExpertJob& job, int2 ends) {
    const int room = ExpertJob::kHeaderBytes + job.n_slots * int(sizeof(Slot<kTokens>)) +
                     warp_index() * job.warp_room;
    SlotCursor cursor;
#pragma unroll 1
    for (int which = Mixture::kShared, index = 0; which >= Mixture::kRouted; --which) {
        const ExpertJob::Kind& kind = job.kinds[which];
        const int end = which == Mixture::kShared ? ends.x : ends.y;
        if (index == end) continue;
        WeightStream weights(job, kind, room, index, end);
        __syncwarp();
        with_format(kind.upper.type, [&](auto format) {
            if constexpr (decltype(format)::kQuantized) weights.start<decltype(format)>();
        });
#pragma unroll 1
        for (int turn = index * kind.item_passes; turn < end * kind.item_passes; ++turn) {
            const Item& item = header().items[kind.item_of(turn)];
            const int n_tokens = uniform(item.n_tokens);
            Sums<kTokens> sums = {};
            with_format(kind.upper.type, [&](auto format) {
                if constexpr (decltype(format)::kQuantized)
                    run_pass<kTokens, decltype(format)>(job, kind, weights, cursor, item.expert,
                                                        n_tokens, sums);
            });
            const int pass = item.first_pass + (turn & (kind.item_passes - 1));
            job.is_up ? store_hidden<kTokens>(job, item, pass, kind.upper.n_out, sums)
                      : store_outputs<kTokens>(job, item, pass, sums);
        }
        index = end;
    }
}

template <int kTokens>
__global__ void __launch_bounds__((ExpertJob::kWarps + ExpertJob::kMaxSlots) * kWarp, 1)
    kernel(const __grid_constant__ ExpertJob job) {
    start_next_grid();
    if (threadIdx.x < ExpertJob::kMaxSlots) {
        header().filled[threadIdx.x].init(1);
        header().drained[threadIdx.x].init(ExpertJob::kWarps);
    }
    copy_codebooks(job.mixture.input.books, dynamic_shared<uint8_t>() + job.books);
    wait_for_inputs();
    if (threadIdx.x == blockDim.x - 1) header().input_scale = *job.dispatch.input_scale;
    const int2 ends = list_items(job);
    __syncthreads();
    if (warp_index() < ExpertJob::kWarps) {
        claim_registers<112>();
        run_items<kTokens>(job, ends);
    } else {
        yield_registers<32>();
        const int index = warp_index() - ExpertJob::kWarps;
        if (index < job.n_slots) gather_tokens<kTokens>(job, ends.y, index);
    }
}

}  // namespace qn::cuda::gemm::experts
