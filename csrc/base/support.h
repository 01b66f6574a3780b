// What a back end can run.
#pragma once

#include "base/device.h"
#include "base/tensor.h"

namespace qn {

// The back end whose limits and habits the graphs for `device` follow. QWEN3NEXT_LOWER_AS names one
// for the CPU to stand in for, which tests the graphs of hardware that is not at hand.
DeviceKind lowering_kind(const Device& device);

// ggml's own answer, less what its back ends accept and then abort on.
bool is_supported(const Device& device, const ggml_tensor* node);

// Whether QWEN3NEXT_AVOID_OPS asks for another lowering of this node's op.
bool is_avoided(const ggml_tensor* node);

// Whether every op can read a view that starts where this one does.
bool is_aligned(const Device& device, const ggml_tensor* view);

}  // namespace qn
