// The warps that convert a product's input and multiply it by the weights.
#pragma once

#include "ops/cuda/products/gemv_tile.cuh"
#include "ops/cuda/program/block.cuh"

namespace qn::cuda::program {

// Each half of a chunk is a head. Four lanes fetch the sums of squares of its parts.
__device__ __forceinline__ gemv::Values await_heads(const Task& task, const Seat& seat) {
    static_assert(2 * kDeltaDim == kChunk);
    const float* const squares = seat.norm + lane_index() % kHeadParts * kPartRows;
    const float* const x = seat.x;
    const float eps = task.eps;
    const bool keeps_normed = seat.keeps_normed;
    const int size = seat.size, second = size > kDeltaDim ? kDeltaDim : 0;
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
    if (keeps_normed) input.x.store(task.normed + seat.column * kChunk, size);
    return input.x;
}

__device__ __noinline__ inline void convert(int stage, int warp) {
    const Task& task = shared().tasks[stage];
    const Seat& seat = seating(stage).seats[warp];
    const int size = seat.size, column = seat.column;
    const bool is_quantized = seat.is_quantized;
    uint8_t* const input = shared().inputs + seat.input;
    gemv::Values x;
    float squares = 0;
    // The last stage's terms are then free, and its results have had time to arrive.
    if (stage > 0) shared().finished[stage - 1].wait(0);
    if (seat.follows_delta_net) {
        x = await_heads(task, seat);
    } else {
        const float *const source = seat.x, *const norm = seat.norm;
        const auto weights = gemv::Values::load(norm, norm ? size : 0);
        x = await([&] { return gemv::Values::load<true>(source, size); }, seat.is_mail);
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
__device__ __forceinline__ void multiply(int stage, int warp) {
    const Seat& seat = seating(stage).seats[warp];
    const bool converts = seat.converts;
    if (converts) convert(stage, warp);
    const LaneRows rows = seating(stage).rows[seat.strip][lane_index()];
    const Position walk = seat.walk, step = seat.step;
    int upper = walk.bytes + rows.upper, lower = walk.bytes + rows.lower;
    int piece = walk.piece, term = walk.term + rows.term;
    const int size = seat.size, input = seat.input, column = seat.column;
    converts ? pass_by_inputs() : meet(kInputsReady);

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

// Inlined in the loop over stages, every format would keep values of its own in registers.
__device__ __noinline__ inline void take_seat(int stage, int warp) {
    if (const Seat& seat = seating(stage).seats[warp]; seat.multiplies) {
        with_format(ggml_type(seat.type),
                    [&](auto format) { multiply<gemv::TileOf<decltype(format)>>(stage, warp); });
    } else {
        if (seat.converts) convert(stage, warp);
        meet(kInputsReady);
    }
    meet(kTermsReady);
}

}  // namespace qn::cuda::program
