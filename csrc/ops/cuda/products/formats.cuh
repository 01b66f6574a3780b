// The weight formats. To add one, write its struct in formats/ and name it in QN_FORMATS.
#pragma once

#include "ops/cuda/products/formats/blocks.cuh"
#include "ops/cuda/products/formats/codebooks.cuh"
#include "ops/cuda/products/formats/floats.cuh"
#include "ops/cuda/products/formats/k_blocks.cuh"
#include "ops/cuda/products/formats/octets.cuh"

namespace qn::cuda {

// The quarter of a chunk that a lane decodes, when `size` weights remain in the row. Past its end,
// where the input is zero, any finite weights will do.
template <class F>
__device__ __forceinline__ int own_quarter(int lane, int size) {
    return F::kWhole || (lane & 3) * kQuarter < size ? lane & 3 : 0;
}

// By the whole block, to shared memory.
__device__ __forceinline__ void copy_codebooks(const Books& books, uint8_t* to) {
#pragma unroll 1
    for (int i = threadIdx.x; i < books.bytes / 16; i += blockDim.x) {
        at<uint4>(to + 16 * i) = reinterpret_cast<const uint4*>(books.data)[i];
    }
}

// clang-format off
#define QN_FORMATS(X)                                                 \
    X(Q1_0) X(Q2_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0)           \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K)                           \
    X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(NVFP4) X(IQ3_XXS) X(IQ3_S)         \
    X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ1_S) X(IQ1_M)                  \
    X(F32) X(F16) X(BF16) X(F8_E4M3)
// clang-format on

// Calls visit(F{}) with the format of a supported type. Each warp branches once, around its whole
// loop, so that one kernel serves every mix of types.
template <class Visit>
__device__ __forceinline__ void with_format(ggml_type type, Visit visit) {
    switch (type) {
#define QN_CASE(F)         \
    case format::F::kType: \
        return visit(format::F{});
        QN_FORMATS(QN_CASE)
#undef QN_CASE
        default:
            __builtin_unreachable();
    }
}

}  // namespace qn::cuda
