// A program's kernel: one block on each multiprocessor, whose warps go through the passes in four
// roles: multipliers, finishers, a planner and fetchers.
#include "ops/cuda/program/batch.cuh"
#include "ops/cuda/program/conv_state.cuh"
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
        if (pass + 1 == program.n_passes) push_convs(program.n_delta_nets, meetings, warp);
#pragma unroll 1
        for (int turn = 0; turn < task.n_turns; ++turn, parity ^= 1) {
            if (task.kind != Work::kDeltaNet && task.sweep.is_batch()) {
                run_batch_job(pass, parity, meetings, warp);
            } else if (task.kind != Work::kDeltaNet) {
                run_job(pass, parity, meetings, warp);
            } else if (program.is_plain) {
                update_part<1>(pass, parity, meetings, warp);
            } else {
                update_part<kShortSpan>(pass, parity, meetings, warp);
            }
        }
    }
}

__device__ __forceinline__ void finish(const Program& program, Meetings meetings, int thread) {
    meetings.terms_ready();
    wait_for_inputs();
    const int half = __ldcg(&program.turnovers[blockIdx.x].half);
    if (thread == 0) shared().half = half;
    int n_turns = 0;
#pragma unroll 1
    for (int pass = 0; pass < program.n_passes; ++pass) {
        const Task& task = shared().tasks[pass];
        if (task.awaits_readers) await_count(program.exchange + half, kFinishers * gridDim.x);
#pragma unroll 1
        for (int round = 0; round * task.sweep.round_turns() < task.n_turns; ++round) {
            const int parity = (n_turns + round) & 1;  // a delta net's rounds are turns
            if (task.kind != Work::kDeltaNet) {
                Finisher(task, round, meetings, thread, half, program.terms).run();
            } else if (program.is_plain) {
                finish_part<1>(task, parity, meetings, thread / kWarp, half);
            } else {
                finish_part<kShortSpan>(task, parity, meetings, thread / kWarp, half);
            }
        }
        shared().finished[pass].arrive();
        if (task.ends_reading) count_in(program.exchange + half);
        n_turns += task.n_turns;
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

int fixed_shared_bytes() {
    static_assert(kChunkInputBytes == sizeof(gemv::Digits));
    static_assert(kTokenInputBytes >= kFinishers * sizeof(DeltaInputs));
    return int(sizeof(Shared) - sizeof(Codebooks));
}

void launch(Program program, void* stream) {
    const Gpu& gpu = current_gpu();
    size_t used = fixed_shared_bytes() + program.books.bytes;
    if (!program.books.bytes && !program.n_choices) used -= sizeof(Shortlist);
    program.ring_begin = round_up(int(used), 128);
    program.terms = int(gpu.shared_bytes / sizeof(float)) - program.resources.n_terms;
    program.ring_end = (program.terms * int(sizeof(float)) - program.resources.input_bytes) & -128;
    program.n_turnovers = gpu.n_sms;
    Grid grid{program.resources.n_blocks, kWarps * kWarp, gpu.shared_bytes};
    grid.is_cooperative = true;  // blocks wait for each other, so all must run at once
    cuda::launch(program_kernel, grid, stream, program);
}

}  // namespace qn::cuda::program
