// The warp that chooses experts and fetches weights, up to two products ahead of the others.
#pragma once

#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/program/delta_net.cuh"

namespace qn::cuda::program {

class Fetcher {
public:
    __device__ __forceinline__ void run(int n_passes) {
        int before_last = -1;
#pragma unroll 1
        for (int pass = 0;; ++pass) {
            if (pass < n_passes && shared().tasks[pass].kind == Work::kDeltaNet) continue;
            // This product's weights take the place of those before the last.
            retire(pass < n_passes ? before_last : pass - 1);
            if (pass == n_passes) return;
            fetch(shared().tasks[pass]);
            shared().asked[pass].arrive();
            before_last = last_, last_ = pass;
        }
    }

private:
    // Pieces are asked for in waves. Polls queue behind them, so a projection's, which are fetched
    // early, may only fill a window. Experts are awaited, and have no such limit.
    static constexpr int kWaveBytes = 20000, kWindowBytes = 48000;

    // Waits for the passes up to `last`.
    __device__ __forceinline__ void outlast(int last) {
#pragma unroll 1
        for (; n_ended_ <= last; ++n_ended_)
            await_exit(n_ended_), shared().finished[n_ended_].wait(0);
    }

    // The pass after a delta net has had results from all of its parts, which have therefore read
    // the conv's state.
    __device__ __forceinline__ void retire(int last) {
#pragma unroll 1
        for (; n_retired_ <= last; ++n_retired_) {
            outlast(n_retired_);
            const Task& before = shared().tasks[max(n_retired_ - 1, 0)];
            if (before.kind == Work::kDeltaNet) push_conv(shared().delta_nets[before.delta_net]);
        }
    }

    // The choice stays in the shortlist until other logits come.
    __device__ __forceinline__ void choose(const Task& task) {
        if (task.logits == ranked_) return;
        ranked_ = task.logits;
        shared().finished[last_].wait(0);
        const float* const logits = task.logits + shared().half;
        const int n_experts = task.n_experts, n_used = task.n_used;
        Logits all = await([&] { return Logits(logits, n_experts); });
        all.rank(n_used, shared().shortlist);
    }

    // A lane takes a piece.
    __device__ __forceinline__ void fetch(const Task& task) {
        const int lane = lane_index(), n_pieces = task.n_pieces();
        const int unit = quotient(lane, task.n_slots), slot = lane - unit * task.n_slots;
        const bool is_up = task.kind == Work::kExpertsUp;
        const Strip strip = task.strips[is_up ? unit % 2 : slot == task.n_slots - 1];
        const int first_row = (unit >> is_up) * strip.tile_rows;
        const int bytes = min(task.n_rows - first_row, strip.tile_rows) * strip.row_bytes;
        const int depth = task.depth(unit, slot), piece = n_fetched_ + lane;
        const bool evicts = depth + strip.tiling.tile_bytes() + last_bytes_ > kWeightBytes;
        const int tile_bytes = task.strips[0].tiling.tile_bytes();
        const int wave = max(quotient(kWaveBytes, tile_bytes), 1);
        const int window =
            max(quotient(task.kind == Work::kProject ? kWindowBytes : kWeightBytes, tile_bytes), 2);
        const uint8_t* from = strip.data + first_row * strip.row_bytes;
        uint8_t* const to = shared().weights + task.place(depth, strip);

        if (task.kind == Work::kExpertsDown || task.slot >= 0) {
            choose(task);
            const Choice* const best = shared().shortlist.ranked;
            const int chosen = is_up ? task.slot : slot;
            if (chosen < task.n_used) from += best[chosen].expert * strip.expert_bytes;
        }
#pragma unroll 1
        for (int turn = 0; turn < n_pieces; turn += wave) {
            const bool has_turn = lane >= turn && lane < min(turn + wave, n_pieces);
            if (__any_sync(kAllLanes, has_turn && evicts)) outlast(last_);
            if (has_turn) {
                if (piece >= window) shared().fetched[piece - window].wait(0);
                copy(to, from, bytes, strip, shared().fetched[piece]);
            }
            __syncwarp();
        }
        n_fetched_ += n_pieces, last_bytes_ = task.n_units * task.unit_bytes();
    }

    __device__ __forceinline__ static void copy(uint8_t* to, const uint8_t* from, int bytes,
                                                const Strip& strip, Barrier& barrier) {
        const int each = strip.tiling.copy_rows * strip.row_bytes;
        bytes = round_up(bytes, 16);
        barrier.arrive_expecting(bytes);
#pragma unroll 1
        for (; bytes > 0; bytes -= each, from += each, to += strip.tiling.pitch)
            copy_bytes(to, from, min(bytes, each), barrier);
    }

    int n_fetched_ = 0, n_ended_ = 0, n_retired_ = 0;
    int last_ = -1, last_bytes_ = 0;  // the product before this one, and its weights
    const float* ranked_ = nullptr;
};

}  // namespace qn::cuda::program
