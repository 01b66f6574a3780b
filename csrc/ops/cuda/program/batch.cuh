// A multiplier in a block that has a batch of tokens. As in the slab form, weights and inputs
// become halves, and each token is a column of the tensor cores. A batch has a norm, and a single
// slice.
#pragma once

#include "ops/cuda/products/halves.cuh"
#include "ops/cuda/products/vector/input.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

// In a token's chunk the quarters take turns, with 8 inputs each.
__device__ __forceinline__ uint8_t* halves_of(const Job& job, const Sweep& sweep, int token) {
    return shared(16 * job.input + token * (sweep.token_pitch * kChunkInputBytes + kTokenGap));
}

// A few tokens at a time, so that their latencies overlap.
__device__ __noinline__ inline void convert_batch(int pass, int parity, int warp) {
    constexpr int kAtOnce = 2;
    const Task& task = shared().tasks[pass];
    const Job& job = shared().plans[parity].jobs[warp];
    const Sweep sweep = task.sweep;
    const int lane = lane_index(), size = job.size, member = job.steps.member,
              stride = task.x.stride;
    const int own = lane % 16 / 2 * 64 + lane / 16 * 16 + lane % 2 * 8;
    const auto weights = gemv::Values::load(job.norm, size);
    const float* x = job.x;
    if (job.opens_pass && pass > 0) wait_for(shared().finished[pass - 1]);
    struct Input {
        gemv::Values of[kAtOnce];
    };
#pragma unroll 1
    for (int first = job.token; first < sweep.n_tokens; first += kAtOnce * sweep.n_groups) {
        const auto token = [&](int i) { return first + i * sweep.n_groups; };
        const auto read = [&] {
            Input all;
#pragma unroll
            for (int i = 0; i < kAtOnce; ++i) {
                all.of[i] = gemv::Values::load<true>(x + i * sweep.n_groups * stride,
                                                     token(i) < sweep.n_tokens ? size : 0);
            }
            return all;
        };
        Input input = await(read, job.is_published);
        float squares[kAtOnce];
        Halves halves[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            squares[i] = warp_sum(input.of[i].weigh(weights));
            const float* const v = input.of[i].v;
            halves[i] = Halves::of({v[0], v[1], v[2], v[3]}, {v[4], v[5], v[6], v[7]});
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            if (token(i) >= sweep.n_tokens) break;
            uint8_t* const to = halves_of(job, sweep, token(i)) + own;
            at<uint2>(to) = halves[i].low, at<uint2>(to + 32) = halves[i].high;
            const int index = token(i) * sweep.token_pitch + member;
            if (lane == 0)
                shared().units[index] = halves[i].unit, shared().squares[index] = squares[i];
        }
        x += kAtOnce * sweep.n_groups * stride;
    }
}

// A lane gets two tokens' sums for each of its two rows.
template <class F>
__device__ __forceinline__ void multiply_batch(const Plan& plan, const Sweep& sweep,
                                               Meetings meetings, int warp) {
    const Job& job = plan.jobs[warp];
    const int lane = opaque(lane_index()) & (kWarp - 1), token = lane % 4 * 2;
    const int upper = plan.rows[job.strip][lane].upper_at(job),
              lower = plan.rows[job.strip][lane].lower_at(job);
    const int quarter = own_quarter<F>(lane, job.size);
    // Columns without a token repeat the last.
    const uint8_t* const inputs =
        halves_of(job, sweep, min(lane / 4, sweep.n_tokens - 1)) + lane % 4 * 16;
    Ring& ring = shared().ring;
    int piece = job.piece,
        term = job.term + plan.rows[job.strip][lane / 4 * 4].term + token * sweep.token_pitch;
    const Steps& steps = keep_steps(job, warp);
    meetings.inputs_ready();
#pragma unroll 1
    do {
        const int stage = Ring::stage_of(piece);
        wait_for(ring.filled[stage], Ring::phase_of(piece));
        const uint8_t* const weights = shared(ring.places[stage]);
        float sums[2][4] = {};  // a product must wait for the last one to the same sums
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Weights a;
            decode<F>(weights + upper, quarter, half, &shared().books, 1, 0, a);
            decode<F>(weights + lower, quarter, half, &shared().books, 1, 1, a);
#pragma unroll
            for (int i = 0; i < kSlices; i += 2) {
                const uint4 x = at<uint4>(inputs + 32 * (half * kSlices + i));
                mma_f16(sums[0], a[i], x.x, x.y), mma_f16(sums[1], a[i + 1], x.z, x.w);
            }
        }
        const int n_own = sweep.n_tokens - token, pitch = sweep.token_pitch,
                  to_lower = steps.to_lower;
        const float* const own_units = shared().units + token * pitch + steps.member;
        const float units[2] = {n_own > 0 ? own_units[0] : 0, n_own > 1 ? own_units[pitch] : 0};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float sum = units[i % 2] * (sums[0][i] + sums[1][i]);
            float* const to = term_at(term + i / 2 * to_lower + i % 2 * pitch);
            if (i % 2 < n_own) *to = sum;
        }
        ring.drained[stage].arrive();
        term += steps.term;
    } while ((piece += steps.piece) < steps.end_piece);
}

__device__ __noinline__ inline void run_batch_job(int pass, int parity, Meetings meetings,
                                                  int warp) {
    const Plan& plan = shared().plans[parity];
    const Job& job = plan.jobs[warp];
    if (job.converts) convert_batch(pass, parity, warp);
    if (job.multiplies) {
        with_format(ggml_type(job.type), [&](auto format) {
            using F = decltype(format);
            if constexpr (F::kQuantized)
                multiply_batch<F>(plan, shared().tasks[pass].sweep, meetings, warp);
        });
    } else {
        meetings.inputs_ready();
    }
    meetings.terms_ready();
}

}  // namespace qn::cuda::program
