// The layout in shared memory that Hopper's copy engine writes and its warpgroup products read.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kPanel = 64;  // halves, which is the 128 bytes over which rows are swizzled

// Panels side by side, in which a row's 16-byte pieces are permuted by the row's number. It must
// lie on a 1024-byte boundary.
template <int kRows, int kColumns>
struct SwizzledTile {
    static_assert(kRows % 8 == 0 && kColumns % kPanel == 0);
    __half panels[kColumns / kPanel][kRows][kPanel];

    __device__ __half* element(int row, int column) {
        return &panels[column / kPanel][row][(column % kPanel) ^ (row % 8 * 8)];
    }

    // Names the tile to wgmma. In units of 16 bytes: its address, and the strides of panels and of
    // groups of eight rows. Last comes the kind of swizzle.
    __device__ uint64_t descriptor() const {
        return (shared_address(this) & 0x3ffff) / 16 | uint64_t(offset(0, kPanel)) << 16 |
               uint64_t(offset(8, 0)) << 32 | uint64_t(1) << 62;
    }

    // What moves a descriptor to an element whose row and column are multiples of 8.
    static constexpr int offset(int row, int column) {
        return ((column / kPanel * kRows + row) * kPanel + column % kPanel) / 8;
    }
};

}  // namespace qn::cuda
