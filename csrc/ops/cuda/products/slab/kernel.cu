// The slab form's kernel. It is slow to compile, so all products share it.
#include "ops/cuda/products/slab/consumer.cuh"
#include "ops/cuda/products/slab/finisher.cuh"
#include "ops/cuda/products/slab/producer.cuh"
#include "ops/cuda/products/slab/share.cuh"

namespace qn::cuda::slab {
namespace {

// A spilled register would wait behind the weights in flight. One group needs only the 128
// registers of a thread in 512, which leaves room for the small kernels before and after.
template <int kGroups>
__global__ void __launch_bounds__(kGroups == 1 ? 512 : kThreads, 1)
    kernel(const __grid_constant__ Job job) {
    const bool is_projection = kGroups > 1 || job.role == Job::kProject;
    if (is_projection) start_next_grid();
    if (warp_index() == kConsumers && lane_index() < kMaxStages) {
        header().filled[lane_index()].init((kProducers + kFinishers) * kWarp);
        header().spent[lane_index()].init(kConsumers * kWarp);
        if constexpr (kHasCopyEngine) publish_to_copy_engine();
    }
    copy_codebooks(job.input.books, shared(kBooks));
    if (job.input.norm) {
        const int first = 32 * int(threadIdx.x);
        if (first < job.bundles[is_projection].matrices[0].n_in)
            prefetch_l2(job.input.norm + first);
    }
    if (!is_projection) {
        list_experts(job);
    } else if (warp_index() == 0) {
        list_projection(job);
    }
    __syncthreads();
    const int warp = uniform(warp_index());
    if (warp < kConsumers) return consume<kGroups>(job);
    if (warp < kConsumers + kProducers) return produce<kGroups>(job, warp - kConsumers);
    finish<kGroups>(job, warp - kConsumers - kProducers);
}

}  // namespace

void run(const Job& job, void* stream) {
    launch(job.n_groups == 1 ? kernel<1> : kernel<kMaxGroups>,
           {unsigned(job.n_blocks), kThreads, size_t(job.shared_bytes)}, stream, job);
}

}  // namespace qn::cuda::slab
