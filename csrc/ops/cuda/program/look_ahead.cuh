// Memory would be idle while the ring is full or the experts are not yet chosen. So a fetcher
// spends those waits on bringing to L2 the projection that follows the next experts. It goes
// backwards, towards the rows that the ring will have asked for by then.
#pragma once

#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

class LookAhead {
public:
    // At the start of each pass.
    __device__ __forceinline__ void aim(int pass, int n_passes, int most_bytes) {
        if (pass <= target_ || most_bytes == 0) return;
        const Task* const tasks = shared().tasks;
        const int own = lane_index();
        const bool is_target = own > pass && own < n_passes && tasks[own].kind == Work::kProject &&
                               tasks[own - 1].kind == Work::kExpertsDown;
        target_ = __ffs(__ballot_sync(kAllLanes, is_target) | 1u << kMaxPasses) - 1;
        n_steps_ = 0;
        if (target_ == kMaxPasses) return;
        const Task& task = tasks[target_];
        const int64_t bytes = int64_t(task.n_rows) * task.strips[0].row_bytes & -16;
        end_ = task.strips[0].data + bytes, n_steps_ = int(min(bytes, int64_t(most_bytes))) / kStep;
    }

    // Until that phase has ended, but only while is_idle().
    template <class IsIdle>
    __device__ __forceinline__ void go_on_until(Barrier& barrier, unsigned phase, IsIdle is_idle) {
#pragma unroll 1
        while (n_steps_ > 0 && !__any_sync(kAllLanes, barrier.has_ended(phase))) {
            if (__any_sync(kAllLanes, is_idle()))
                prefetch_by_warp(end_ -= kStep, kStep), --n_steps_;
            spin(kStepCycles);
            yield();
        }
    }

private:
    // About a block's share of the bandwidth. More would hold up the results that travel meanwhile.
    static constexpr int kStep = 4 << 10, kStepCycles = 350;

    const uint8_t* end_ = nullptr;
    int n_steps_ = 0, target_ = -1;
};

}  // namespace qn::cuda::program
