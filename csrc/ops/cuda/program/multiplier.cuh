// The warps that convert a product's input and multiply it by the weights.
#pragma once

#include "ops/cuda/products/vector/tile.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

// Each half of a chunk is a head. Four lanes fetch the sums of squares of its parts.
__device__ __forceinline__ gemv::Values await_heads(const Task& task, const Job& job) {
    static_assert(2 * kDeltaDim == kChunk);
    const float* const squares = job.norm + lane_index() % kHeadParts * kPartRows;
    const float* const x = job.x;
    const float eps = task.eps;
    float* const normed = task.normed ? task.normed + job.column * kChunk : nullptr;
    const int size = job.size, second = size > kDeltaDim ? kDeltaDim : 0;
    struct Input {
        gemv::Values x;
        float squares[2];
    };
    Input input = await([&] {
        return Input{gemv::Values::load<true>(x, size),
                     {load_relaxed(squares), load_relaxed(squares + second)}};
    });
#pragma unroll
    for (int head = 0; head < 2; ++head) {
        const float factor = rms_factor(warp_sum<kHeadParts>(input.squares[head]), kDeltaDim, eps);
        for (int i = 0; i < 4; ++i) input.x.v[4 * head + i] *= factor;
    }
    if (normed) input.x.store(normed, size);
    return input.x;
}

__device__ __noinline__ inline void convert(int pass, int parity, int warp) {
    const Task& task = shared().tasks[pass];
    const Job& job = shared().plans[parity].jobs[warp];
    const int size = job.size, member = job.steps.member;
    const bool is_quantized = job.is_quantized;
    const float earlier_squares =
        job.accumulates && lane_index() == 0 ? shared().squares[member] : 0;
    uint8_t* const input = shared(16 * job.input);
    gemv::Values x;
    float squares = 0;
    // The last pass's terms are then free, and its results have had time to arrive.
    if (job.opens_pass && pass > 0) wait_for(shared().finished[pass - 1]);
    if (job.follows_delta_net) {
        x = await_heads(task, job);
    } else {
        const float *const source = job.x, *const norm = job.norm;
        const auto weights = gemv::Values::load(norm, norm ? size : 0);
        x = await([&] { return gemv::Values::load<true>(source, size); }, job.is_published);
        if (norm) squares = x.weigh(weights);
    }
    // It is in both branches, so that the sum's latency overlaps with the conversion's.
    const auto note = [&](float unit) {
        const float total = earlier_squares + warp_sum(squares);
        if (lane_index() == 0) shared().squares[member] = total, shared().units[member] = unit;
    };
    if (is_quantized) {
        note(at<gemv::Digits>(input).convert(x));
    } else {
        x.store(&at<float>(input)), note(1);
    }
}

template <class Tile>
__device__ __forceinline__ void multiply(int pass, int parity, Meetings meetings, int warp) {
    const Plan& plan = shared().plans[parity];
    const Job& job = plan.jobs[warp];
    const bool converts = job.converts, goes_ahead = converts && job.opens_pass;
    if (converts) convert(pass, parity, warp);
    const LaneRows rows = plan.rows[job.strip][lane_index()];
    const int upper = rows.upper_at(job), lower = rows.lower_at(job);
    int piece = job.piece, term = job.term + rows.term;
    const int size = job.size, input = job.input;
    const bool accumulates = job.accumulates && rows.has_term;
    const Steps& steps = keep_steps(job, warp);
    meetings.inputs_ready(goes_ahead);

    const Tile tile(shared(16 * input), size, &shared().books);
    Ring& ring = shared().ring;
#pragma unroll 1
    do {
        const int stage = Ring::stage_of(piece);
        wait_for(ring.filled[stage], Ring::phase_of(piece));
        const uint8_t* const weights = shared(ring.places[stage]);
        const float before = accumulates ? *term_at(term) : 0;
        const float sum = Tile::reduce(tile.multiply(weights + upper, weights + lower));
        if (rows.has_term) *term_at(term) = before + shared().units[steps.member] * sum;
        ring.drained[stage].arrive();
        term += steps.term;
    } while ((piece += steps.piece) < steps.end_piece);
}

// Inlined in the loop over turns, every format would keep values of its own in registers.
__device__ __noinline__ inline void run_job(int pass, int parity, Meetings meetings, int warp) {
    if (const Job& job = shared().plans[parity].jobs[warp]; job.multiplies) {
        with_format(ggml_type(job.type), [&](auto format) {
            multiply<gemv::TileOf<decltype(format)>>(pass, parity, meetings, warp);
        });
    } else {
        if (job.converts) convert(pass, parity, warp);
        meetings.inputs_ready();
    }
    meetings.terms_ready();
}

}  // namespace qn::cuda::program
