#include "ops/cpu/products/product.h"

#ifdef QN_ISA_SCALAR

// ggml's dot products serve every type: it has vector code for more processors than we do.
namespace qn::cpu::scalar {
const ProductKernels product_kernels = {[](ggml_type) -> const ProductKernel* { return nullptr; }};
}  // namespace qn::cpu::scalar

#else

#include "ops/cpu/products/float_method.h"
#include "ops/cpu/products/formats.h"
#include "ops/cpu/products/integer_unpacker.h"

namespace qn::cpu::QN_ISA {
namespace {

template <class Unpacker>
void multiply(const Product& p) {
    int done = 0;
    if (p.n_tokens == 1) {
        done = FewTokens<Unpacker, 1>(p).multiply();
    } else if (p.n_tokens <= Unpacker::kFewTokens) {
        done = FewTokens<Unpacker, Unpacker::kFewTokens>(p).multiply();
    }
    if (done < p.n_rows) multiply_panels<Unpacker>(p, done);
}

template <class Unpacker>
constexpr ProductKernel kKernel = {Unpacker::encode, Unpacker::Method::kSpanBytes,
                                   multiply<Unpacker>};

const ProductKernel* find(ggml_type type) {
#ifndef QN_ISA_AVXVNNI  // which takes those of avx2
    if (type == GGML_TYPE_F32) return &kKernel<FloatUnpacker<F32>>;
    if (type == GGML_TYPE_F16) return &kKernel<FloatUnpacker<F16>>;
    if (type == GGML_TYPE_BF16) return &kKernel<FloatUnpacker<BF16>>;
#endif
#define QN_FIND(Format) \
    if (type == GGML_TYPE_##Format) return &kKernel<IntegerUnpacker<Format>>;
    QN_EACH_FORMAT(QN_FIND)
    return nullptr;
}

}  // namespace

const ProductKernels product_kernels = {find};

}  // namespace qn::cpu::QN_ISA

#endif
