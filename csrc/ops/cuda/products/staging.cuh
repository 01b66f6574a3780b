// How weights reach shared memory. The four lanes that decode a row also copy it, so no warp waits
// for another, and one pointer and constant offsets address everything.
#pragma once

#include "ops/cuda/products/formats.cuh"

namespace qn::cuda {

// Starts to copy the 16-byte units that hold a chunk of one row, `span` bytes of them.
template <int kMaxSpan>
__device__ __forceinline__ void stage_chunk(uint8_t* to, const uint8_t* chunk,
                                            int span = kMaxSpan) {
    // The lanes' 64 bytes start on a sector, or L2 would send many sectors twice.
    const int skew = int(uintptr_t(chunk) % 32), first = lane_index() % 4 * 16 - (skew & 16);
    const uint8_t* from = chunk - skew + lane_index() % 4 * 16;
#pragma unroll
    for (int i = 0; i < kMaxSpan + 16; i += 64) {
        if (unsigned(first + i) < unsigned(span)) cp_async_weights(to + first + i, from + i);
    }
}

// Where that leaves the chunk's first byte.
template <class F>
__device__ __forceinline__ int staged_skew(const uint8_t* chunk) {
    return int(uintptr_t(chunk)) & (16 - F::kAlignment);
}

// The quarter of a chunk that this lane decodes. Past the row's end, where the input is zero, any
// finite weights will do.
__device__ __forceinline__ int own_quarter(int chunk, int n_in) {
    const int mine = lane_index() % 4;
    return chunk * kChunk + mine * kQuarter < n_in ? mine : 0;
}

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

}  // namespace qn::cuda
