#include "ops/cpu/products/amx_method.h"
#include "ops/cpu/products/formats.h"

namespace qn::cpu::avx512 {
namespace {

template <class Unpacker>
void multiply(const Product& p) {
    const WholeTiles tiles;
    multiply_panels<Unpacker>(p, 0);
}

template <class Unpacker>
constexpr ProductKernel kKernel = {AmxMethod::encode, AmxMethod::kSpanBytes, multiply<Unpacker>};

}  // namespace

const ProductKernel* find_amx_kernel(ggml_type type) {
#define QN_FIND(Format) \
    if (type == GGML_TYPE_##Format) return &kKernel<AmxUnpacker<Format>>;
    QN_EACH_FORMAT(QN_FIND)
    return type == GGML_TYPE_BF16 ? &kKernel<AmxBf16Unpacker> : nullptr;
}

}  // namespace qn::cpu::avx512
