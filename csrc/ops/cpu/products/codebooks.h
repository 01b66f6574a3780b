#pragma once

#include "ops/cpu/products/product.h"

namespace qn::cpu {

// ggml keeps its codebooks private, so they are read off blocks that it dequantises.
const Codebooks& codebooks();

}  // namespace qn::cpu
