// A block's shared memory, and how its warps wait for each other.
#pragma once

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/program/exchange.cuh"
#include "ops/cuda/program/ring.cuh"
#include "ops/cuda/program/task.cuh"

namespace qn::cuda::program {

// A multiplier's share of a turn: one column of every n_groups-th unit. Pointers are to its chunk
// of the input.
struct alignas(16) Job {
    bool converts, multiplies, is_quantized, is_published;
    bool follows_delta_net, keeps_normed;
    bool opens_pass, accumulates;  // in the first turn; in a slice after the first
    uint8_t strip, type;
    uint8_t member;         // its column within the slice
    uint8_t skew;           // of its segment in row 0
    int16_t size;           // of its chunk of the input
    int16_t input;          // in Shared::inputs
    const float *x, *norm;  // the norm's weights, or after a delta net its squares
    int piece, piece_step, end_piece;
    int offset;  // of its chunk in a row of a piece
    int term, term_step, column;
};

// Where a lane finds its two rows in a piece, and its term.
struct alignas(16) LaneRows {
    int upper, lower, term;
    uint8_t upper_skew, lower_skew;
    bool has_term;
};

// Of one turn.
struct Plan {
    Job jobs[kMaxMultipliers];
    LaneRows rows[2][kWarp];    // for each strip
    int key_heads[kFinishers];  // of a delta net's parts
};

// A part of a delta net, after the conv.
struct DeltaInputs {
    float qk[2][kDeltaDim], v_gain[2][kPartRows];
};

// The ring's bytes follow what the program needs of the last two members.
struct Shared {
    union {
        alignas(16) uint8_t inputs[kInputBytes];
        DeltaInputs delta_inputs[kFinishers];
    };
    float terms[kTerms];
    alignas(16) float units[kMaxMultipliers], squares[kMaxMultipliers];  // of each member's input
    Plan plans[2];  // of even and odd turns, counted through the program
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

// Without the copy engine it polls, as it would have to on a GPU that has none.
__device__ __forceinline__ void wait_for(Barrier& barrier, unsigned phase = 0) {
    if (barrier.has_ended(phase)) return;
    kHasCopyEngine&& shared().has_bulk_copy ? barrier.wait(phase) : barrier.poll(phase);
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
