// The quantised formats that have kernels. Each is named after its ggml type.
#pragma once

#include "ops/cpu/products/block_formats.h"
#include "ops/cpu/products/codebook_formats.h"
#include "ops/cpu/products/k_formats.h"
#include "ops/cpu/products/octet_formats.h"

// clang-format off
#define QN_EACH_FORMAT(X)                       \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K)     \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0)     \
    X(MXFP4) X(NVFP4) X(IQ4_NL) X(IQ4_XS)       \
    X(IQ3_XXS) X(IQ3_S)                         \
    X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ1_S) X(IQ1_M)
// clang-format on
