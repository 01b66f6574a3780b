// Half-precision operands of the tensor cores, from shared memory and from earlier results.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda {

// The padding puts the eight rows that ldmatrix reads at once on different banks.
template <int kRows, int kColumns>
struct alignas(16) HalfTile {
    __half rows[kRows][kColumns + 8];

    // Each of these loads the 16 x 16 elements from (row, column) on.

    // A left operand whose m runs down the tile.
    __device__ void load_left(uint32_t (&a)[4], int row, int column) const {
        ldmatrix(a, down_first(row, column));
    }
    // A left operand whose m runs across it.
    __device__ void load_left_transposed(uint32_t (&a)[4], int row, int column) const {
        ldmatrix_trans(a, across_first(row, column));
    }
    // Two right operands whose n runs across it.
    __device__ void load_right(uint32_t (&b)[4], int row, int column) const {
        ldmatrix_trans(b, down_first(row, column));
    }
    // Two right operands whose n runs down it.
    __device__ void load_right_transposed(uint32_t (&b)[4], int row, int column) const {
        ldmatrix(b, across_first(row, column));
    }

private:
    __device__ const __half* down_first(int row, int column) const {
        return &rows[row][column] + lane_index() % 16 * (kColumns + 8) + lane_index() / 16 * 8;
    }
    __device__ const __half* across_first(int row, int column) const {
        const int lane = lane_index();
        return &rows[row][column] + (lane / 16 * 8 + lane % 8) * (kColumns + 8) + (lane & 8);
    }
};

// d[0] and d[1], side by side, += a b
__device__ __forceinline__ void mma_16x16(float (*d)[4], const uint32_t (&a)[4],
                                          const uint32_t (&b)[4]) {
    mma_f16(d[0], a, b[0], b[1]);
    mma_f16(d[1], a, b[2], b[3]);
}

// A result's layout is a left operand's, so one product feeds the next without leaving registers.
template <int kTiles>
__device__ __forceinline__ void to_left_operands(uint32_t (&a)[kTiles / 2][4],
                                                 const float (&d)[kTiles][4]) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
        a[i / 2][i % 2 * 2] = pack_f16(d[i][0], d[i][1]);
        a[i / 2][i % 2 * 2 + 1] = pack_f16(d[i][2], d[i][3]);
    }
}

}  // namespace qn::cuda
