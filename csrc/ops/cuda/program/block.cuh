// A block's shared memory, and how its warps wait for each other.
#pragma once

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/delta/net.cuh"
#include "ops/cuda/program/exchange.cuh"
#include "ops/cuda/program/ring.cuh"
#include "ops/cuda/program/task.cuh"

namespace qn::cuda::program {

// How a multiplier goes from unit to unit.
struct alignas(16) Steps {
    int piece, end_piece, term;
    uint8_t member;    // its column within the slice
    int16_t to_lower;  // from the terms of a lane's upper row to those of its lower
};

// A multiplier's share of a turn: one column of every n_groups-th unit. Pointers are to its chunk
// of the input.
struct alignas(16) Job {
    bool converts, multiplies, is_quantized, is_published;
    bool follows_delta_net;
    bool opens_pass, accumulates;  // in the first turn; in a slice after the first
    uint8_t strip, type;
    uint8_t skew;           // of its segment in row 0
    int16_t size;           // of its chunk of the input
    int16_t input;          // in shared memory, in units of 16 bytes
    const float *x, *norm;  // the norm's weights, or after a delta net its squares
    Steps steps;
    int piece;
    int offset;  // of its chunk in a row of a piece
    int term, column;
    int token;  // the first that it converts
};

// Where a lane finds its two rows in a piece, and its term.
struct alignas(16) LaneRows {
    int upper, lower, term;
    uint8_t upper_skew, lower_skew;
    bool has_term;

    __device__ int upper_at(const Job& job) const {
        return upper + ((upper_skew + job.skew) & 15) + job.offset;
    }
    __device__ int lower_at(const Job& job) const {
        return lower + ((lower_skew + job.skew) & 15) + job.offset;
    }
};

// A team's share of a delta net's turn: one part of one span's state. Pointers are to the layer's
// arrays.
struct alignas(16) PartJob {
    float *state, *conv_state;
    float* record;  // null unless the span is tentative
    int part, key_head;
    int first_row, n_tokens;  // none, if the team has no part
    int inputs, outputs;      // in shared memory; among the terms
};

// Of one turn.
struct Plan {
    Job jobs[kMaxMultipliers];
    LaneRows rows[2][kWarp];  // for each strip
    PartJob parts[kFinishers];
};

// A token's inputs to a part of a delta net, after the conv.
struct DeltaInputs {
    alignas(16) float qk[2][kDeltaDim];
    float v[kPartRows], gain[kPartRows];
    Gates gates;
};

// The ring's bytes follow what the program needs of the last two members, and then come the inputs
// and the terms.
struct Shared {
    static constexpr int kMembers = kProgramTokens * kTokenChunks;

    alignas(16) float units[kMembers], squares[kMembers];  // of each member's input
    Plan plans[2];                 // of even and odd turns, counted through the program
    Steps steps[kMaxMultipliers];  // see keep_steps()
    Ring ring;
    Barrier inputs_ready;
    Barrier finished[kMaxPasses], chosen[kMaxChoices];  // each is used once
    Task tasks[kMaxPasses];
    DeltaArgs delta_nets[kMaxDeltaNets];
    int half;  // of the exchange; there once the first turn's terms are
    bool has_bulk_copy;
    Choice choices[kMaxChoices][Mixture::kMaxUsed];
    Shortlist shortlist;
    Codebooks books;
};

__device__ __forceinline__ Shared& shared() { return *dynamic_shared<Shared>(); }
__device__ __forceinline__ uint8_t* shared(int offset) {
    return dynamic_shared<uint8_t>() + offset;
}

// The decoders leave no registers for these. They are copied because racecheck loses the order of
// the planner's writes once a warp has passed a named barrier that the planner is not in.
__device__ __forceinline__ const Steps& keep_steps(const Job& job, int warp) {
    if (lane_index() == 0) at<uint4>(shared().steps + warp) = at<uint4>(&job.steps);
    return shared().steps[warp];
}

// Terms are numbered as if shared memory held nothing else.
__device__ __forceinline__ float* term_at(int index) { return dynamic_shared<float>() + index; }

// Without the copy engine it polls, as it would have to on a GPU that has none.
__device__ __forceinline__ void wait_for(Barrier& barrier, unsigned phase = 0) {
    if (barrier.has_ended(phase)) return;
    kHasCopyEngine&& shared().has_bulk_copy ? barrier.wait(phase) : barrier.poll(phase);
}

// Whole 16-byte units, to L2.
__device__ __forceinline__ void prefetch_by_warp(const void* data, int bytes) {
    if constexpr (kHasCopyEngine) {
        if (shared().has_bulk_copy) {
            if (lane_index() == 0) prefetch_bytes(data, bytes);
            return;
        }
    }
#pragma unroll 8
    for (int i = 64 * lane_index(); i < bytes; i += 64 * kWarp) prefetch_l2(&at<uint8_t>(data) + i);
}

// Multipliers and finishers meet twice in each turn. The planner joins them the second time.
//
// Where warps can sleep on a barrier in shared memory, the first meeting is one, so that a warp can
// arrive without waiting. bar.arrive could do that anywhere, but after it racecheck loses track of
// named barriers, and reports races across them.
class Meetings {
public:
    __device__ explicit Meetings(const Resources& resources)
        : n_threads_(int16_t((resources.n_multipliers + kFinishers) * kWarp)),
          can_sleep_(resources.has_bulk_copy) {}

    __device__ void init() const { shared().inputs_ready.init(n_threads_); }

    __device__ int n_multipliers() const { return unsigned(n_threads_) / kWarp - kFinishers; }
    // Side jobs go to the last multipliers, as the first ones wait for results.
    __device__ int rank_from_last(int warp) const { return n_multipliers() - 1 - warp; }

    // A multiplier that needs no other's input may go ahead.
    __device__ void inputs_ready(bool goes_ahead = false) const {
        __syncwarp();
        if constexpr (kHasCopyEngine) {
            Barrier& barrier = shared().inputs_ready;
            if (can_sleep_) return goes_ahead ? barrier.arrive() : barrier.arrive_and_wait();
        }
        sync_group(kInputs, n_threads_);
    }

    __device__ void terms_ready() const { __syncwarp(), sync_group(kSums, n_threads_ + kWarp); }

private:
    enum { kInputs = 1, kSums };

    int16_t n_threads_;
    bool can_sleep_;
};

}  // namespace qn::cuda::program
