#include "ops/cpu/products/product.h"

#ifdef QN_ISA_SCALAR

// ggml's dot products serve every type: it has vector code for more processors than we do.
namespace qn::cpu::scalar {
const ProductKernels product_kernels = {[](ggml_type) -> const ProductKernel* { return nullptr; }};
}  // namespace qn::cpu::scalar

#else

#include "ops/cpu/products/block_formats.h"
#include "ops/cpu/products/codebook_formats.h"
#include "ops/cpu/products/float_method.h"
#include "ops/cpu/products/integer_unpacker.h"
#include "ops/cpu/products/k_formats.h"

namespace qn::cpu::QN_ISA {
namespace {

template <class Unpacker>
void multiply(const Product& p) {
    const int done = p.n_tokens == 1 ? LoneToken<Unpacker>(p).multiply() : 0;
    if (done < p.n_rows) multiply_panels<Unpacker>(p, done);
}

template <class Unpacker>
constexpr ProductKernel kKernel = {Unpacker::Method::encode, Unpacker::Method::kSpanBytes,
                                   multiply<Unpacker>};

#define QN_FORMAT(Unpacker, Format) \
    if (type == GGML_TYPE_##Format) return &kKernel<Unpacker<Format>>

const ProductKernel* find(ggml_type type) {
    QN_FORMAT(FloatUnpacker, F32);
    QN_FORMAT(FloatUnpacker, F16);
    QN_FORMAT(FloatUnpacker, BF16);
    QN_FORMAT(IntegerUnpacker, Q2_K);
    QN_FORMAT(IntegerUnpacker, Q3_K);
    QN_FORMAT(IntegerUnpacker, Q4_K);
    QN_FORMAT(IntegerUnpacker, Q5_K);
    QN_FORMAT(IntegerUnpacker, Q6_K);
    QN_FORMAT(IntegerUnpacker, Q4_0);
    QN_FORMAT(IntegerUnpacker, Q8_0);
    QN_FORMAT(IntegerUnpacker, MXFP4);
    QN_FORMAT(IntegerUnpacker, IQ4_NL);
    QN_FORMAT(IntegerUnpacker, IQ4_XS);
    QN_FORMAT(IntegerUnpacker, IQ3_XXS);
    QN_FORMAT(IntegerUnpacker, IQ3_S);
    return nullptr;
}

}  // namespace

const ProductKernels product_kernels = {find};

}  // namespace qn::cpu::QN_ISA

#endif
