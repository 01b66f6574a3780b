// The interface of the matrix product kernels.
#pragma once

#include <ggml.h>

#include <cstddef>
#include <cstdint>

#include "ops/cpu/grid.h"
#include "ops/cpu/isa.h"

namespace qn::cpu {

// Activations are encoded, and weights unpacked, in spans of this many. A row's last may be short.
inline constexpr int kSpan = 256;

// The widths that the kernels take are multiples of it.
inline constexpr int kWidthUnit = 32;

// The most tokens of one Product. Their activations stay in the L2 cache while the weights pass by.
inline constexpr int kMaxTokens = 128;

// A kernel may read this many spans beyond the last token's.
inline constexpr int kSpareTokens = 16;

// The values that the codes of non-linear formats stand for, each plus its format's zero point.
struct Codebooks {
    static constexpr int kIq4Zero = 128, kFp4Zero = 12, kIq3XxsZero = 31, kIq3SZero = 15;
    static constexpr int kIq2Zero = 43, kIq1Zero = 9;

    uint8_t iq4[16], fp4[16];
    Grid<256> iq3_xxs;  // its magnitudes are halved
    Grid<512> iq3_s;
    Grid<256, 8> iq2_xxs;
    Grid<512, 8> iq2_xs;
    Grid<1024, 8> iq2_s;
    Grid<2048, 8> iq1;
};

// y = base + factor W x
struct Token {
    const char* x;      // the first span, encoded
    const float* base;  // null for zeros; may be y
    float factor;
    float* y;
};

// Some rows of a matrix times some tokens. A result does not depend on the other tokens, or on
// where between multiples of 32 the rows are cut, except that floats sum a lone token differently.
struct Product {
    const char* weights;
    size_t row_bytes;
    int n_in, n_rows;
    const char* next;  // the weights that will probably follow, to prefetch; or null
    const Token* tokens;
    int n_tokens;
    size_t span_stride;  // bytes from one span of a token to its next
    const Codebooks* codebooks;
};

// How one weight type is multiplied. Types with the same `encode` can share their activations.
struct ProductKernel {
    void (*encode)(const float* x, int n, char* span);  // n is at most kSpan
    size_t span_bytes;
    void (*multiply)(const Product&);
};

struct ProductKernels {
    const ProductKernel* (*find)(ggml_type);  // null for a type that has none
};

QN_KERNEL_TABLE(ProductKernels, product_kernels)

namespace avxvnni {
extern const ProductKernels product_kernels;
}
namespace avx512 {
const ProductKernel* find_amx_kernel(ggml_type);
}

// Null for a type that has no kernel. `batch` is the number of tokens that a product will usually
// have, if they are always encoded one after another, and otherwise 0.
const ProductKernel* find_kernel(Isa isa, ggml_type type, int batch);

}  // namespace qn::cpu
