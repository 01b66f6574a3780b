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
    const bool keeps_normed = job.keeps_normed;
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
    if (keeps_normed) input.x.store(task.normed + job.column * kChunk, size);
    return input.x;
}

__device__ __noinline__ inline void convert(int pass, int warp) {
    const Task& task = shared().tasks[pass];
    const Job& job = plan_of(pass).jobs[warp];
    const int size = job.size, column = job.column;
    const bool is_quantized = job.is_quantized;
    uint8_t* const input = shared().inputs + job.input;
    gemv::Values x;
    float squares = 0;
    // The last pass's terms are then free, and its results have had time to arrive.
    if (pass > 0) shared().finished[pass - 1].wait(0);
    if (job.follows_delta_net) {
        x = await_heads(task, job);
    } else {
        const float *const source = job.x, *const norm = job.norm;
        const auto weights = gemv::Values::load(norm, norm ? size : 0);
        x = await([&] { return gemv::Values::load<true>(source, size); }, job.is_published);
        if (norm) squares = x.weigh(weights);
    }
    // The sum is in both branches, so that its latency overlaps with the conversion's.
    if (is_quantized) {
        const float unit = at<gemv::Digits>(input).convert(x);
        shared().squares[column] = warp_sum(squares), shared().units[column] = unit;
    } else {
        x.store(&at<float>(input));
        shared().squares[column] = warp_sum(squares), shared().units[column] = 1;
    }
}

template <class Tile>
__device__ __forceinline__ void multiply(int pass, int warp) {
    const Job& job = plan_of(pass).jobs[warp];
    const bool converts = job.converts;
    if (converts) convert(pass, warp);
    const LaneRows rows = plan_of(pass).rows[job.strip][lane_index()];
    const Position walk = job.walk, step = job.step;
    int upper = walk.bytes + rows.upper, lower = walk.bytes + rows.lower;
    int piece = walk.piece, term = walk.term + rows.term;
    const int size = job.size, input = job.input, column = job.column;
    converts ? signal_inputs() : meet(kInputsReady);

    const Tile tile(shared().inputs + input, size, &shared().books);
    const float unit = shared().units[column];
#pragma unroll 1
    do {
        shared().fetched[piece].wait(0);
        const float sum =
            Tile::reduce(tile.multiply(shared().weights + upper, shared().weights + lower));
        if (rows.has_term) shared().terms[term] = unit * sum;
        upper += step.bytes, lower += step.bytes, term += step.term;
    } while ((piece += step.piece) < walk.end_piece);
}

// Inlined in the loop over passes, every format would keep values of its own in registers.
__device__ __noinline__ inline void run_job(int pass, int warp) {
    if (const Job& job = plan_of(pass).jobs[warp]; job.multiplies) {
        with_format(ggml_type(job.type),
                    [&](auto format) { multiply<gemv::TileOf<decltype(format)>>(pass, warp); });
    } else {
        if (job.converts) convert(pass, warp);
        meet(kInputsReady);
    }
    meet(kTermsReady);
}

}  // namespace qn::cuda::program
