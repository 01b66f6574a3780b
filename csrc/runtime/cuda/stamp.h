// Times kernels where they run. Events between them would undo their overlap.
#pragma once

#include <cstdint>

namespace qn::cuda {

// Writes the GPU's clock, in nanoseconds, once the kernels before it have finished.
void stamp(uint64_t* time, void* stream);

// Whether this build was compiled for it, going by that kernel.
bool has_code_for_current_gpu();

}  // namespace qn::cuda
