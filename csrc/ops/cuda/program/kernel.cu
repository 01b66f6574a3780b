// A program's kernel: one block on each multiprocessor, whose warps go through the passes in four
// roles: multipliers, finishers, a planner and fetchers.
#include "ops/cuda/program/fetcher.cuh"
#include "ops/cuda/program/finisher.cuh"
#include "ops/cuda/program/multiplier.cuh"
#include "ops/cuda/program/planner.cuh"
#include "ops/cuda/program/set_up.cuh"

namespace qn::cuda::program {
namespace {

__device__ __forceinline__ void multiply(const Program& program, Meetings meetings, int warp) {
    meetings.terms_ready();
    wait_for_inputs();
    int parity = 0;
#pragma unroll 1
    for (int pass = 0; pass < program.n_passes; ++pass) {
        const Task& task = shared().tasks[pass];
#pragma unroll 1
        for (int turn = 0; turn < task.n_turns; ++turn, parity ^= 1) {
            if (task.kind == Work::kDeltaNet) {
                update_part(pass, turn, parity, meetings,
                            program.resources.n_multipliers - 1 - warp);
            } else {
                run_job(pass, parity, meetings, warp);
            }
        }
    }
}

__device__ __forceinline__ void finish(const Program& program, Meetings meetings, int thread) {
    meetings.terms_ready();
    wait_for_inputs();
    const int half = __ldcg(&program.turnovers[blockIdx.x].half);
    if (thread == 0) shared().half = half;
#pragma unroll 1
    for (int pass = 0; pass < program.n_passes; ++pass) {
        const Task& task = shared().tasks[pass];
#pragma unroll 1
        for (int round = 0; round * task.sweep.round_turns() < task.n_turns; ++round) {
            if (task.kind == Work::kDeltaNet) {
                finish_part(task, round, meetings, thread / kWarp, half);
            } else {
                Finisher(task, round, meetings, thread, half).run();
            }
        }
        shared().finished[pass].arrive();
    }
}

__device__ __forceinline__ void fetch(const Program& program, int rank) {
    if constexpr (kHasCopyEngine) {
        if (program.resources.has_bulk_copy) return Fetcher<true>(program, rank).run();
    }
    Fetcher<false>(program, rank).run();
}

__global__ void __launch_bounds__(kWarps* kWarp, 1)
    program_kernel(const __grid_constant__ Program program) {
    start_next_grid();
    if (program.n_passes == 0) return wait_for_inputs();
    const int warp = uniform(warp_index()), n_multipliers = program.resources.n_multipliers;
    const Meetings meetings(program.resources);
    set_up(program, warp);
    if (warp < n_multipliers) {
        multiply(program, meetings, warp);
    } else if (warp < n_multipliers + kFinishers) {
        finish(program, meetings, int(threadIdx.x) - n_multipliers * kWarp);
    } else if (warp == n_multipliers + kFinishers) {
        plan(program, meetings);
    } else {
        fetch(program, kWarps - 1 - warp);
    }
}

}  // namespace

// A large ring needs few pieces, and one warp keeps it full. A small one needs many, which a lone
// warp would be too slow to prepare.
Resources Resources::of(const Gpu& gpu) {
    const int ring_bytes = int(gpu.shared_bytes - sizeof(Shared) + sizeof(Codebooks));
    const bool is_roomy = gpu.has_bulk_copy && ring_bytes > 128 << 10;
    Resources r{};
    r.has_bulk_copy = gpu.has_bulk_copy;
    r.n_fetchers = is_roomy ? 1 : kMaxFetchers;
    r.n_multipliers = kWarps - kFinishers - 1 - r.n_fetchers;
    r.piece_bytes = ring_bytes * (is_roomy ? 26 : 18) / 100;
    r.window_bytes = is_roomy ? 48000 : ring_bytes;
    return r;
}

void launch(Program program, void* stream) {
    const Gpu& gpu = current_gpu();
    size_t used = sizeof(Shared) - sizeof(Codebooks) + program.books.bytes;
    if (!program.books.bytes && !program.n_choices) used -= sizeof(Shortlist);
    program.ring_begin = round_up(int(used), 128), program.ring_end = int(gpu.shared_bytes);
    Grid grid{gpu.n_sms, kWarps * kWarp, gpu.shared_bytes};
    grid.is_cooperative = true;  // blocks wait for each other, so all must run at once
    cuda::launch(program_kernel, grid, stream, program);
}

}  // namespace qn::cuda::program
