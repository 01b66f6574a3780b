// A block's shared memory, and how its warps and the blocks wait for each other.
#pragma once

#include "ops/cuda/hopper.cuh"
#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

// A pass as it is for one block: strips, residual and results start at its first row. A unit is
// one piece for each slot. In experts_up, units of gate and of up take turns.
struct Task : Work {
    Strip strips[2];
    int n_rows, n_units;
    int slot;                   // whose routed expert experts_up takes, or else -1
    int key_heads[kFinishers];  // of a delta net's parts

    __device__ int n_pieces() const { return n_units * n_slots; }

    __device__ int unit_bytes() const {
        return (n_slots - 1) * strips[0].tiling.tile_bytes() + strips[1].tiling.tile_bytes();
    }

    // How many bytes of the task's pieces come before this one.
    __device__ int depth(int unit, int of_slot) const {
        return unit * unit_bytes() + of_slot * strips[0].tiling.tile_bytes();
    }

    // Where such a piece lies among the block's weights.
    __device__ int place(int depth, const Strip& strip) const {
        return from_top ? kWeightBytes - depth - strip.tiling.tile_bytes() : depth;
    }
};

// Where a multiplier is among the block's weights, pieces and terms.
struct alignas(16) Position {
    int bytes, piece, term, end_piece;
};

// A multiplier's share of a product. Pointers are to its chunk of the input.
struct alignas(16) Job {
    bool converts, multiplies, is_quantized, is_published;
    uint8_t strip, type, column;
    bool follows_delta_net, keeps_normed;
    int16_t size;           // of the input, from this chunk on
    int input;              // in Shared::inputs
    const float *x, *norm;  // the norm's weights, or after a delta net its squares
    Position walk, step;
};

// What a lane adds to its warp's position.
struct alignas(16) LaneRows {
    int upper, lower, term, has_term;
};

struct Plan {
    Job jobs[kMultipliers];
    LaneRows rows[2][kWarp];  // for each strip
};

// A part of a delta net, after the conv.
struct DeltaInputs {
    float qk[2][kDeltaDim], v_gain[2][kPartRows];
};

struct Shared {
    uint8_t weights[kWeightBytes];
    alignas(16) uint8_t inputs[kInputBytes];
    DeltaInputs delta_inputs[kFinishers];
    float terms[kTerms];
    alignas(16) float units[kMultipliers], squares[kMultipliers];  // of each column's input
    Plan plans[2];                                                 // of even and odd passes
    Codebooks books;
    Shortlist shortlist;
    // A product's weights are all asked for; a piece has come; a pass's results are published. No
    // barrier is used twice, so none has a phase to keep track of.
    Barrier asked[kMaxPasses], fetched[kMaxPieces], finished[kMaxPasses];
    Task tasks[kMaxPasses];
    DeltaArgs delta_nets[kMaxDeltaNets];
    int half;  // of the exchange; there once the first pass's terms are
};

static_assert(sizeof(Shared) <= 227 << 10);

__device__ __forceinline__ Shared& shared() { return *dynamic_shared<Shared>(); }

__device__ __forceinline__ Plan& plan_of(int pass) { return shared().plans[pass & 1]; }

// Multipliers and finishers meet twice in each pass. The planner joins them the second time.
enum Meeting { kInputsReady = 1, kTermsReady, kMeetingsEnd };

__device__ __forceinline__ void meet(Meeting why) {
    sync_group(why, (kMultipliers + kFinishers + (why == kTermsReady)) * kWarp);
}

// For a multiplier that needs no other's input.
__device__ __forceinline__ void signal_inputs() {
    __syncwarp();
    arrive_at_group(kInputsReady, (kMultipliers + kFinishers) * kWarp);
}

// Multipliers tell the fetcher that they have left a pass. `finished` implies as much, but
// racecheck follows no chain of barriers. A few barriers can take turns at this: finishers wait for
// `asked`, which keeps the multipliers within five passes of the fetcher.
__device__ __forceinline__ int exit_of(int pass) { return kMeetingsEnd + (pass & 7); }

__device__ __forceinline__ void leave(int pass) {
    __syncwarp();
    arrive_at_group(exit_of(pass), (kMultipliers + 1) * kWarp);
}

__device__ __forceinline__ void await_exit(int pass) {
    __syncwarp();
    sync_group(exit_of(pass), (kMultipliers + 1) * kWarp);
}

// ---- Published results ----
// A result is its own flag: a float of the exchange has all its bits set until it is published,
// once in a program. That takes one trip to L2 and back, where a fence and a counter would take
// three.

inline constexpr uint32_t kUnpublished = ~0u;

__device__ __forceinline__ void publish(float* published, float x) {
    store_relaxed(published, __uint_as_float(min(__float_as_uint(x), kUnpublished - 1)));
}

// A warp repeats read(), which returns a struct of what load_relaxed() gave it, until that is
// complete in all lanes. Lanes that left the loop one by one would be slow to join again.
template <class Read>
__device__ __forceinline__ auto await(Read read, bool is_published = true) {
    using Result = decltype(read());
    struct Words {
        uint32_t all[sizeof(Result) / 4];
    };
    while (true) {
        const Result result = read();
        uint32_t top = 0;
#pragma unroll
        for (const uint32_t word : bit_cast<Words>(result).all) top = max(top, word);
        const bool is_missing = top == kUnpublished && is_published;
        if (is_missing) yield();
        if (!__any_sync(kAllLanes, is_missing)) return result;
    }
}

}  // namespace qn::cuda::program
