// The warps that choose experts and bring weights into the ring, as far ahead of the multipliers as
// it has room, whichever pass those are in. All of them place every piece, and take turns to fetch.
#pragma once

#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/program/block.cuh"
#include "ops/cuda/program/piece.cuh"

namespace qn::cuda::program {

// A lone warp takes several cycles an instruction. So lanes prepare a piece each, which leaves
// little to do for one piece after the other, and little after the wait for the experts.
template <bool kBulk>
class Fetcher {
public:
    __device__ __forceinline__ Fetcher(const Program& program, int rank)
        : program_(program),
          rank_(rank),
          next_(rank),
          allocator_(program.ring_end - program.ring_begin) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int pass = 0; pass < program_.n_passes; ++pass) {
            const Task& task = shared().tasks[pass];
            if (task.kind == Work::kDeltaNet) continue;
#pragma unroll 1
            for (int index = 0; index < task.n_turns; ++index) {
                const Turn turn(task, index);
#pragma unroll 1
                for (int first = 0; first < turn.n_pieces(); first += kWarp)
                    fetch(pass, turn, first);
            }
        }
    }

private:
    __device__ __forceinline__ static void wait(Barrier (&barriers)[Ring::kStages], int piece) {
        Barrier& barrier = barriers[Ring::stage_of(piece)];
        kBulk ? barrier.wait(Ring::phase_of(piece)) : barrier.poll(Ring::phase_of(piece));
    }

    // Memory would be idle until the experts are chosen, so the weights that follow theirs go to
    // L2. Asked for at once, they would hold up the results that travel meanwhile.
    __device__ __forceinline__ void look_ahead(int experts_up) const {
        constexpr int kStep = 4 << 10, kStepCycles = 350;  // about a block's share of the bandwidth
        if (experts_up + 2 >= program_.n_passes) return;
        const Task& task = shared().tasks[experts_up + 2];
        if (task.kind != Work::kProject) return;
        const Strip& strip = task.strips[0];
        const int bytes =
            min(int64_t(task.n_rows) * strip.row_bytes, int64_t(program_.resources.ahead_bytes));
        Barrier& routed = shared().finished[experts_up - 1];
#pragma unroll 1
        for (int done = 0; done + kStep <= bytes; done += kStep) {
            if (__any_sync(kAllLanes, routed.has_ended(0))) break;
            prefetch_by_warp(strip.data + done, kStep);
            spin(kStepCycles);
        }
    }

    // Up to 32 of the turn's pieces.
    __device__ __forceinline__ void fetch(int pass, const Turn& turn, int first_in_turn) {
        const Task& task = shared().tasks[pass];
        Ring& ring = shared().ring;
        const int lane = lane_index(), n_fetchers = program_.resources.n_fetchers;
        const int first = allocator_.n_placed(),
                  count = min(turn.n_pieces() - first_in_turn, kWarp);
        Piece piece(task, turn, first_in_turn + min(lane, count - 1));
        const auto [offset, n_evicted, awaited] = allocator_.place(
            piece.room, count, task.logits ? program_.ring_end : program_.resources.window_bytes);
        const int place = program_.ring_begin + offset, later = first + lane - next_;
        if (lane < count && later >= 0 && later == quotient(later, n_fetchers) * n_fetchers)
            announce(piece, Ring::stage_of(first + lane), place);
        if constexpr (kBulk) count_drained(first);
        __syncwarp();

        if (task.kind == Work::kExpertsDown || task.slot >= 0) {
            const bool is_routed = piece.slot < task.n_used;
            const Choice* const best = choose(pass);
            if (is_routed) piece.runs.from += best[piece.slot].expert * piece.expert_bytes;
        }
#pragma unroll 1
        for (; next_ < first + count; next_ += n_fetchers) {
            const Runs runs = piece.runs.in_lane(next_ - first);
            uint8_t* const to = shared(__shfl_sync(kAllLanes, place, next_ - first));
            const int n_gone = __shfl_sync(kAllLanes, n_evicted, next_ - first),
                      earlier = __shfl_sync(kAllLanes, awaited, next_ - first);
#pragma unroll 1
            for (; n_drained_ < n_gone; ++n_drained_) wait(ring.drained, n_drained_);
            Barrier& filled = ring.filled[Ring::stage_of(next_)];
            if (earlier >= n_drained_) wait(ring.filled, earlier);
            if constexpr (kBulk) {
                runs.copy_in_bulk(to, filled);
            } else {
                runs.copy_by_lanes(to, filled);
            }
        }
    }

    // Of the pieces before `end`, in one trip to shared memory, where waits would take one each.
    __device__ __forceinline__ void count_drained(int end) {
        const int piece = n_drained_ + lane_index();
        const bool is_there =
            piece >= end || lane_index() == kWarp - 1 ||
            !shared().ring.drained[Ring::stage_of(piece)].has_ended(Ring::phase_of(piece));
        n_drained_ += __ffs(__ballot_sync(kAllLanes, is_there)) - 1;
    }

    __device__ __forceinline__ static void announce(const Piece& piece, int stage, int place) {
        Ring& ring = shared().ring;
        ring.places[stage] = place;
        const int n_absent = Ring::kReaders - piece.n_readers * kWarp;
        if (n_absent > 0) ring.drained[stage].arrive_for(n_absent);
        if constexpr (kBulk) {
            ring.filled[stage].arrive_expecting(piece.runs.bytes);
        } else {
            ring.filled[stage].arrive();
        }
    }

    // Every block repeats the choice, which costs less than handing it on.
    __device__ __forceinline__ const Choice* choose(int pass) {
        const Task& task = shared().tasks[pass];
        const int choice = task.choice, n_experts = task.n_experts, n_used = task.n_used;
        Choice* const best = shared().choices[choice];
        if (choice == last_choice_) return best;
        last_choice_ = choice;
        if (rank_ > 0) return wait_for(shared().chosen[choice]), best;

        const int experts_up = pass - (task.kind == Work::kExpertsDown);
        if constexpr (kBulk) look_ahead(experts_up);
        wait_for(shared().finished[experts_up - 1]);
        const float* const logits = task.logits + shared().half;
        Logits all = await([&] { return Logits(logits, n_experts); });
        all.rank(n_used, shared().shortlist, best);
        shared().chosen[choice].arrive();
        return best;
    }

    const Program& program_;
    const int rank_;
    int next_;  // piece that this fetcher takes
    int n_drained_ = 0, last_choice_ = -1;
    RingAllocator allocator_;
};

}  // namespace qn::cuda::program
