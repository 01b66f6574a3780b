// A program's kernel: one block on each multiprocessor, whose warps go through the passes in four
// roles: multipliers, finishers, a planner and a fetcher.
#include "ops/cuda/program/fetcher.cuh"
#include "ops/cuda/program/finisher.cuh"
#include "ops/cuda/program/multiplier.cuh"
#include "ops/cuda/program/planner.cuh"
#include "ops/cuda/program/set_up.cuh"

namespace qn::cuda::program {
namespace {

__device__ __forceinline__ void multiply(int n_passes, int warp) {
    meet(kTermsReady);
    wait_for_inputs();
#pragma unroll 1
    for (int pass = 0; pass < n_passes; ++pass) {
        if (shared().tasks[pass].kind == Work::kDeltaNet) {
            update_part(pass, team_of(warp));
        } else {
            run_job(pass, warp);
        }
        leave(pass);
    }
}

__device__ __forceinline__ void finish(const Program& program, int thread) {
    meet(kTermsReady);
    wait_for_inputs();
    const int half = __ldcg(program.halves + blockIdx.x);
    if (thread == 0) shared().half = half;
#pragma unroll 1
    for (int pass = 0; pass < program.n_passes; ++pass) {
        if (const Task& task = shared().tasks[pass]; task.kind == Work::kDeltaNet) {
            finish_part(task, thread / kWarp, half);
        } else {
            Finisher(task, thread, half).run(shared().asked[pass]);
        }
        shared().finished[pass].arrive();
    }
}

__global__ void __launch_bounds__(kWarps* kWarp, 1)
    program_kernel(const __grid_constant__ Program program) {
    start_next_grid();
    const int warp = uniform(warp_index());
    set_up(program, warp);
    if (warp < kMultipliers) {
        multiply(program.n_passes, warp);
    } else if (warp < kMultipliers + kFinishers) {
        finish(program, int(threadIdx.x) - kMultipliers * kWarp);
    } else if (warp == kMultipliers + kFinishers) {
        planner(program);
    } else {
        Fetcher().run(program.n_passes);
    }
}

}  // namespace

void launch(const Program& program, void* stream) {
    Grid grid{current_gpu().n_sms, kWarps * kWarp, sizeof(Shared)};
    grid.is_cooperative = true;  // blocks wait for each other, so all must run at once
    cuda::launch(program_kernel, grid, stream, program);
}

}  // namespace qn::cuda::program
