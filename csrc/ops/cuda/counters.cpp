#include "ops/cuda/counters.h"

#include "ops/cuda/launch.h"

namespace qn::cuda {

Counters::Counters() {
    void* memory = nullptr;
    check(cudaMalloc(&memory, kCount * sizeof(unsigned)), "allocate the kernels' counters");
    data_.reset(static_cast<unsigned*>(memory), cudaFree);
    check(cudaMemset(memory, 0, kCount * sizeof(unsigned)), "clear the kernels' counters");
    // Kernels run on streams that do not wait for the default one.
    check(cudaStreamSynchronize(nullptr), "clear the kernels' counters");
}

}  // namespace qn::cuda
