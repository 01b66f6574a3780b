#include "ops/cpu/products/product.h"

namespace qn::cpu {

const ProductKernel* find_kernel(Isa isa, ggml_type type, [[maybe_unused]] int batch) {
#ifdef QN_CPU_AMX
    // With fewer tokens, dequantising the weights costs more than the tiles save.
    if (isa == Isa::amx && batch >= 48) {
        if (const ProductKernel* kernel = avx512::find_amx_kernel(type)) return kernel;
    }
#endif
#ifdef QN_CPU_AVXVNNI
    if (isa == Isa::avxvnni) {
        if (const ProductKernel* kernel = avxvnni::product_kernels.find(type)) return kernel;
    }
#endif
    return product_kernels(isa).find(type);
}

}  // namespace qn::cpu
