// Weights pass through a ring of bytes in shared memory, in pieces that are numbered through the
// program.
#pragma once

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/common.cuh"
#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

// A warp waits only for its own pieces, so it cannot follow every phase of a barrier. It need not:
// with so few in the ring, the piece that last had the same stage is gone by then.
struct Ring {
    static constexpr int kStages = 64, kMaxPieces = 28;
    static constexpr int kReaders = kMaxMultipliers * kWarp;  // a fetcher stands in for absent ones

    static_assert(kMaxPieces + kMaxMultipliers <= kStages, "a multiplier skips that many");
    static_assert(kMaxPieces + kMaxFetchers - 1 + kWarp <= kStages, "fetchers prepare that many");

    __device__ static int stage_of(int piece) { return unsigned(piece) % kStages; }
    __device__ static unsigned phase_of(int piece) { return unsigned(piece) / kStages; }

    Barrier filled[kStages], drained[kStages];
    int places[kStages];  // in shared memory
};

// Finds the pieces' places, a lane for each. Its addresses keep growing from lap to lap.
class RingAllocator {
public:
    struct Place {
        int offset;     // in the ring
        int n_evicted;  // pieces that must have left before this one comes
        int awaited;    // a piece that must have landed, for it to stay within the window
    };

    __device__ explicit RingAllocator(int bytes) : bytes_(bytes) {}

    __device__ int n_placed() const { return n_placed_; }

    // For the next `count` pieces. The whole warp must call.
    __device__ __forceinline__ Place place(int room, int count, int window_bytes) {
        const int lane = lane_index();
        room = lane < count ? room : 0;
        int end = head_ + warp_prefix_sum(room);
        // A piece that would cross the ring's end starts the next lap.
        int own_lap = lap_;
#pragma unroll 1
        for (unsigned late; (late = __ballot_sync(kAllLanes, end > lap_ + bytes_));) {
            const int first = __ffs(late) - 1;
            lap_ += bytes_;
            const int gap = lap_ - __shfl_sync(kAllLanes, end - room, first);
            if (lane >= first) end += gap, own_lap = lap_;
        }

        // Pieces are counted from lane 0's here.
        const int start = end - room;
        const auto start_of = [&](int piece) {
            const int now = __shfl_sync(kAllLanes, start, piece & (kWarp - 1)),
                      before = __shfl_sync(kAllLanes, earlier_start_, piece & (kWarp - 1));
            return piece >= 0 ? now : before;
        };
        const auto oldest_within = [&](int bytes) {
            int piece = lane + 1 - Ring::kMaxPieces;
#pragma unroll
            for (int step = kWarp / 2; step > 0; step /= 2) {
                if (start_of(min(piece + step - 1, lane)) < end - bytes) piece += step;
            }
            return n_placed_ + piece;
        };
        const Place result{start - own_lap, oldest_within(bytes_),
                           min(oldest_within(window_bytes) - 1, n_placed_ + lane - 2)};
        earlier_start_ = start_of(lane + count - kWarp);
        head_ = __shfl_sync(kAllLanes, end, kWarp - 1), n_placed_ += count;
        return result;
    }

private:
    const int bytes_;
    int head_ = 0, lap_ = 0, n_placed_ = 0;
    int earlier_start_ = 0;  // of one of the last 32 pieces
};

}  // namespace qn::cuda::program
