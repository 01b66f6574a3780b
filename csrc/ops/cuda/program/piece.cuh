// A piece of the weights on its way into shared memory.
#pragma once

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/program/task.cuh"

namespace qn::cuda::program {

// Runs of `each` bytes, `stride` apart from `from` on, that come to lie `pitch` apart. Copies move
// 16-byte units, so a run keeps the skew of its first byte.
struct Runs {
    const uint8_t* from;
    int bytes, each, stride, pitch;

    __device__ __forceinline__ Runs in_lane(int lane) const {
        const auto get = [&](auto x) { return __shfl_sync(kAllLanes, x, lane); };
        return {reinterpret_cast<const uint8_t*>(get(uintptr_t(from))), get(bytes), get(each),
                get(stride), get(pitch)};
    }

    __device__ __forceinline__ const uint8_t* first_unit(int run) const {
        return reinterpret_cast<const uint8_t*>(uintptr_t(from + unsigned(run * stride)) &
                                                ~uintptr_t(15));
    }

    // A lane hands a run to the copy engine. `filled` expects the bytes.
    __device__ __forceinline__ void copy_in_bulk(uint8_t* to, Barrier& filled) const {
        const int run = lane_index(), left = bytes - run * each;
        if (left > 0) copy_bytes(to + run * pitch, first_unit(run), min(left, each), filled);
    }

    // Eight lanes take a run, a cache line at a time, so that no sector is asked for twice. All
    // runs must be whole.
    __device__ __forceinline__ void copy_by_lanes(uint8_t* to, Barrier& filled) const {
        constexpr int kLine = 128, kRunLanes = kLine / 16, kUnrolled = 5 * kLine;
#pragma unroll 1
        for (int run = lane_index() / kRunLanes; run * each < bytes; run += kWarp / kRunLanes) {
            const uint8_t* source = first_unit(run);
            int offset = 16 * (lane_index() % kRunLanes) - int(uintptr_t(source) % kLine);
            uint8_t* target = to + run * pitch + offset;
            source += offset;
#pragma unroll 1
            do {
#pragma unroll
                for (int i = 0; i < kUnrolled; i += kLine)
                    cp_async_weights(target + i, source + i, unsigned(offset + i) < unsigned(each));
                target += kUnrolled, source += kUnrolled;
            } while ((offset += kUnrolled) < each);
        }
        filled.arrive_after_copies();
    }
};

struct Piece {
    __device__ __forceinline__ Piece(const Task& task, const Turn& turn, int index) {
        const int i = quotient(index, turn.n_segments), unit = turn.unit(i);
        const int member = (index - i * turn.n_segments) * task.sweep.segment_columns,
                  column = turn.first_column + member, own_slot = quotient(column, task.n_chunks);
        const bool is_gated = task.kind == Work::kGated;
        const Strip strip = task.strips[task.strip_of(unit, own_slot)];
        n_readers = min(int(task.sweep.segment_columns), turn.n_columns - member);
        room = (strip.tiling.tile_bytes() + 4 + 127) & -128;  // decoders read a word too far
        slot = is_gated ? task.slot : own_slot, expert_bytes = strip.expert_bytes;

        const int row = (unit >> is_gated) * strip.tile_rows,
                  n_rows = min(turn.n_rows - row, strip.tile_rows);
        const int start = (column - own_slot * task.n_chunks) * strip.chunk_bytes,
                  length = min(n_readers * strip.chunk_bytes, strip.row_bytes - start);
        runs.from = strip.data + int64_t(turn.first_row + row) * strip.row_bytes + start;
        runs.stride = strip.tiling.copy_rows * strip.row_bytes, runs.pitch = strip.tiling.pitch;
        runs.each = strip.is_segmented ? (length + strip.max_skew + 15) & -16 : runs.stride;
        runs.bytes = strip.is_segmented ? n_rows * runs.each : (n_rows * length + 15) & -16;
    }

    Runs runs;      // of expert 0
    int room;       // that it takes in the ring
    int n_readers;  // multipliers
    int slot;       // whose expert it belongs to
    int64_t expert_bytes;
};

}  // namespace qn::cuda::program
