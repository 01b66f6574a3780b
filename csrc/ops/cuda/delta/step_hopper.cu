// The delta step with a cluster for each head. One multiprocessor takes over a microsecond to write
// a head's state, so the idle ones share that work.
#include "ops/cuda/delta/step.cuh"
#include "ops/cuda/hopper.cuh"

namespace qn::cuda {
namespace {

// Results travel by asynchronous stores: a cluster barrier would wait for the state's stores too.
class Cluster {
public:
    static constexpr int kSize = kStepCluster;

    __device__ void join(int n_floats) {
        if (threadIdx.x == 0) arrived_.init(1);
        sync_cluster();
        // Results may land first: the phase cannot end without this arrival.
        if (threadIdx.x == 0) arrived_.arrive_expecting(n_floats * sizeof(float));
    }
    __device__ void send(float* to, float x) { send_to_block(0, to, x, arrived_); }
    __device__ void receive() { arrived_.wait(0); }

private:
    Barrier arrived_;
};

}  // namespace

void delta_step_hopper(const DeltaArgs& args, unsigned* counters, void* stream) {
    launch_step<Cluster>(args, counters, stream);
}

}  // namespace qn::cuda
