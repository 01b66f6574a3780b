// Times kernels where they run. Events between them would undo their overlap.
#pragma once

#include <cstdint>

namespace qn::cuda {

// Writes the GPU's clock, in nanoseconds, once the kernels before it have finished.
void stamp(uint64_t* time, void* stream);

}  // namespace qn::cuda
