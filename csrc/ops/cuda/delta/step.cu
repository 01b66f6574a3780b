// The delta step with one block for each head.
#include "ops/cuda/delta/step.cuh"

namespace qn::cuda {
namespace {

struct OneBlock {
    static constexpr int kSize = 1;

    __device__ void join(int) { __syncthreads(); }
    __device__ void send(float* to, float x) { *to = x; }
    __device__ void receive() {}
};

}  // namespace

void delta_step(const DeltaArgs& args, unsigned* counters, void* stream) {
    const Gpu& gpu = current_gpu();
    if (gpu.has_wgmma && args.n_seqs * args.heads.n_value * kStepCluster <= gpu.n_sms) {
        return delta_step_hopper(args, counters, stream);
    }
    launch_step<OneBlock>(args, counters, stream);
}

}  // namespace qn::cuda
