// The warps that fetch a block's slabs, taking turns with the copies. They do not pause between
// runs, nor wait for the inputs.
#pragma once

#include <climits>

#include "ops/cuda/products/slab/block.cuh"

namespace qn::cuda::slab {

// The most slabs that are under way. More would not arrive sooner, and every other load of the GPU
// would queue behind them.
inline constexpr int kWindow = 2;

__device__ __forceinline__ const uint8_t* unit_of(const uint8_t* p) {
    return reinterpret_cast<const uint8_t*>(uintptr_t(p) / 16 * 16);
}

// Copy i goes from `from` + i * stride to `to` + i * kProducers * copies.pitch.
__device__ __forceinline__ void copy_in_bulk(uint8_t* to, const uint8_t* from, int stride,
                                             int count, const Copies& copies, Barrier& filled) {
    const int lane = lane_index();
    filled.arrive_expecting(lane < count ? copies.span : 0);
    if (lane >= count) return;
    copy_bytes(to + lane * kProducers * copies.pitch, unit_of(from + lane * stride), copies.span,
               filled);
}

template <int kPasses>
__device__ __forceinline__ void copy_by_lanes(uint8_t* to, const uint8_t* from, int stride,
                                              int count, const Copies& copies, Barrier& filled) {
    const int own = 16 * lane_index();
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
        const uint8_t* const source = unit_of(from + own + unsigned(i * stride));
#pragma unroll
        for (int j = 0; j < kPasses * 16 * kWarp; j += 16 * kWarp)
            cp_async_if(to + own + i * kProducers * copies.pitch + j, source + j,
                        own + j < copies.span);
    }
    filled.arrive_after_copies();
}

// Floats are not staged, but they can be in L2 by the time that the inputs are ready.
__device__ __forceinline__ void prefetch_floats(const Run& run, int first_row, int producer) {
    constexpr int kLine = 128;
    const int bytes = min(run.n_chunks * kChunk, run.n_in - run.first_chunk * kChunk) *
                      quotient(run.row_bytes, run.n_in);
#pragma unroll 1
    for (int row = first_row + producer; row < min(first_row + run.slab_rows(), run.n_rows);
         row += kProducers) {
#pragma unroll 1
        for (int i = kLine * lane_index(); i < bytes; i += kLine * kWarp)
            prefetch_l2(run.weights + int64_t(row) * run.row_bytes + i);
    }
}

template <int kGroups>
__device__ __forceinline__ void produce(const Job& job, int producer) {
    Ring ring(job), oldest(job);
    int n_free = kWindow < header().n_stages ? kWindow : INT_MAX;
#pragma unroll 1
    for (int i = 0; i < header().n_runs; ++i) {
        const Run run = header().runs[i];
        const Copies& copies = run.copies;
        const int stride = kProducers * run.row_bytes << copies.log_rows;
#pragma unroll 1
        for (int row = 0; row < run.n_rows; row += run.slab_rows(), ring.advance()) {
            const int n_rows = run.is_quantized() ? min(run.slab_rows(), run.n_rows - row) : 0;
            const int count = ceil_div((n_rows >> copies.log_rows) - producer, kProducers);
            uint8_t* const to =
                shared(ring.offset() + sum_bytes(kGroups) + producer * copies.pitch);
            const uint8_t* const from =
                run.weights + int64_t(row + (producer << copies.log_rows)) * run.row_bytes;
            if (ring.lap() > 0) ring.spent().wait(ring.lap() - 1);
            if (n_free > 0) {
                --n_free;
            } else {
                oldest.filled().wait(oldest.lap()), oldest.advance();
            }
            if (!run.is_quantized()) prefetch_floats(run, row, producer);
            if constexpr (kHasCopyEngine) {
                // The copy engine is slow to take more than one copy for each row of a tile.
                if (job.has_bulk_copy && copies.log_rows == run.log_teams) {
                    copy_in_bulk(to, from, stride, count, copies, ring.filled());
                    __syncwarp();
                    continue;
                }
            }
            copies.span <= 3 * 16 * kWarp
                ? copy_by_lanes<3>(to, from, stride, count, copies, ring.filled())
                : copy_by_lanes<5>(to, from, stride, count, copies, ring.filled());
        }
    }
    cp_async_commit(), cp_async_wait();
}

}  // namespace qn::cuda::slab
