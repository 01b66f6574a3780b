// How weights reach shared memory. Each warp copies what it will decode itself, so it never waits
// for another.
#pragma once

#include "ops/cuda/formats.cuh"

namespace qn::cuda {

// Rows of a matrix that one warp multiplies. They come in adjacent pairs, `pair_step` rows apart.
struct Strip {
    const Matrix& matrix;
    const uint8_t* first;
    int n_rows;
    int pair_step;

    // Those of `most` rows from `row` on that the matrix has.
    __device__ __forceinline__ Strip(const Matrix& m, int expert, int row, int most,
                                     int pair_step = 2)
        : matrix(m),
          first(m.data + expert * m.expert_bytes + int64_t(row) * m.row_bytes),
          pair_step(pair_step) {
        const int left = max(m.n_out - row, 0);
        n_rows = min(most, left / pair_step * 2 + min(left % pair_step, 2));
    }

    __device__ __forceinline__ const uint8_t* address(int row, int chunk) const {
        return first +
               ((row / 2 * pair_step + row % 2) * matrix.row_bytes + chunk * matrix.chunk_bytes);
    }

    // Starts to copy one chunk of each row: half a warp a row, so that requests are whole sectors.
    __device__ __forceinline__ void stage(int chunk, uint8_t* buffer) const {
        const int left = matrix.row_bytes - chunk * matrix.chunk_bytes;
        const int bytes = min(matrix.span, left + matrix.span - matrix.chunk_bytes);
        const int side = lane_index() / 16;
#pragma unroll 1
        for (int offset = lane_index() % 16 * 16; offset < bytes; offset += 256) {
            const uint8_t* from = address(side, chunk) + offset;
            uint8_t* to = buffer + side * matrix.pitch + offset;
#pragma unroll 4
            for (int row = side; row < n_rows; row += 2) {
                cp_async_weights(to, from - uintptr_t(from) % 16);
                from += pair_step * matrix.row_bytes;
                to += 2 * matrix.pitch;
            }
        }
    }

    // Where stage() puts a row's chunk.
    __device__ __forceinline__ const uint8_t* staged(int row, int chunk,
                                                     const uint8_t* buffer) const {
        return buffer + row * matrix.pitch + int(uintptr_t(address(row, chunk)) % 16);
    }

    __device__ __forceinline__ void prefetch(int chunk) const {
        const int bytes = min(matrix.chunk_bytes, matrix.row_bytes - chunk * matrix.chunk_bytes);
#pragma unroll 1
        for (int row = lane_index() / 4; row < n_rows; row += 8) {
#pragma unroll 1
            for (int offset = lane_index() % 4 * 128; offset < bytes; offset += 512) {
                prefetch_l2(address(row, chunk) + offset);
            }
        }
    }

    // The quarter of a chunk that this lane decodes. Past the row's end, where the input is zero,
    // any finite weights will do.
    __device__ __forceinline__ int quarter(int chunk) const {
        const int mine = lane_index() % 4;
        return chunk * kChunk + mine * kQuarter < matrix.n_in ? mine : 0;
    }
};

// Copies the tables, if there are any, to shared memory. A block-wide barrier.
__device__ __forceinline__ const Codebooks* stage_codebooks(const Codebooks* books,
                                                            uint8_t* shared) {
    if (books) {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < sizeof(Codebooks) / 16; i += blockDim.x) {
            at<uint4>(shared + 16 * i) = reinterpret_cast<const uint4*>(books)[i];
        }
        __syncthreads();
    }
    return &at<Codebooks>(shared);
}

inline int codebook_bytes(const Codebooks* books) { return books ? int(sizeof(Codebooks)) : 0; }

}  // namespace qn::cuda
