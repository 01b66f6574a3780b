// Copies activations between a GPU and RAM.
#pragma once

#include <ggml.h>

namespace qn::cuda {

// to = from + addend. `to` is contiguous, as is `addend`, which is null or on the GPU with it.
// `pinned` says that the one in RAM is page-locked.
void copy_rows(const ggml_tensor* from, const ggml_tensor* addend, ggml_tensor* to, bool pinned,
               void* stream);

}  // namespace qn::cuda
