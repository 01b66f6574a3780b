// Copies activations between a GPU and RAM.
#pragma once

#include <ggml.h>

namespace qn::cuda {

// `to` is contiguous. `pinned` says that the one in RAM is page-locked.
void copy_rows(const ggml_tensor* from, ggml_tensor* to, bool pinned, void* stream);

}  // namespace qn::cuda
