// What a back end can run.
#pragma once

#include "base/device.h"
#include "base/tensor.h"

namespace qn {

// ggml's own answer, less what its back ends accept and then abort on.
bool is_supported(const Device& device, const ggml_tensor* node);

}  // namespace qn
