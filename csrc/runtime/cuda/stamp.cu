#include "runtime/cuda/stamp.h"

#include "ops/cuda/launch.h"
#include "ops/cuda/ptx.cuh"

namespace qn::cuda {
namespace {

__global__ void write_time(uint64_t* time) {
    start_next_grid();
    wait_for_inputs();
    *time = clock_ns();
}

}  // namespace

void stamp(uint64_t* time, void* stream) { launch(write_time, {1, 1}, stream, time); }

}  // namespace qn::cuda
