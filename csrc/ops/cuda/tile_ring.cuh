// Tiles that one thread has Hopper's copy engine fetch, in the order in which warps will use them.
#pragma once

#include "ops/cuda/hopper.cuh"

namespace qn::cuda {

// In shared memory. Tiles are numbered from 0 on, and every reading warp takes each of them.
template <int kRows, int kColumns, int kSlots>
class alignas(1024) TileRing {
public:
    using Tile = SwizzledTile<kRows, kColumns>;

    // By one thread. A barrier must follow.
    __device__ void init(int n_reading_warps) {
        for (int i = 0; i < kSlots; ++i) filled_[i].init(1), drained_[i].init(n_reading_warps);
        publish_to_tensor_cores();
    }

    __device__ void fill(unsigned i, const TileMap& map, int row, int column) {
        if (i >= kSlots) drained_[i % kSlots].wait(i / kSlots - 1);
        filled_[i % kSlots].arrive_expecting(sizeof(Tile));
#pragma unroll
        for (int panel = 0; panel < kColumns / kPanel; ++panel) {
            copy_panel(tiles_[i % kSlots].panels[panel], map, row, column + panel * kPanel,
                       filled_[i % kSlots]);
        }
    }

    __device__ const Tile& acquire(unsigned i) {
        filled_[i % kSlots].wait(i / kSlots);
        return tiles_[i % kSlots];
    }

    __device__ void release(unsigned i) {
        if (lane_index() == 0) drained_[i % kSlots].arrive();
    }

private:
    Tile tiles_[kSlots];
    Barrier filled_[kSlots], drained_[kSlots];
};

}  // namespace qn::cuda
