// A pass as it is for one block, and the turns in which the block takes it.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

// Strips, residual and results start at the block's first row, and activations at its first token.
struct Task : Work {
    Strip strips[2];
    Sweep sweep;
    int n_rows;
    int n_turns;  // a block without rows still has a round, in which it sees all of the input
    int slot;     // whose routed expert a gated pass takes, or else -1

    // A unit is a tile of one matrix. In a gated pass those of gate and up alternate.
    __device__ int strip_of(int unit, int of_slot) const {
        return kind == kGated ? unit & 1 : of_slot == n_slots - 1;
    }
};

// Some units by one slice. Its pieces are numbered unit by unit.
struct Turn {
    __device__ __forceinline__ Turn(const Task& task, int index) {
        const Sweep sweep = task.sweep;
        const int round = quotient(index, sweep.round_turns());
        const int within = index - round * sweep.round_turns(), log_sides = sweep.n_sides - 1;
        slice = within >> log_sides, side = within & log_sides, unit_step = sweep.n_sides;
        first_row = round * sweep.round_rows;
        n_rows = min(task.n_rows - first_row, int(sweep.round_rows));
        const int tile_rows = task.strips[0].tile_rows;
        n_units =
            quotient(n_rows + tile_rows - 1, tile_rows) << (task.kind == Work::kGated) >> log_sides;
        first_column = slice * sweep.slice_columns;
        n_columns = min(task.n_columns() - first_column, int(sweep.slice_columns));
        n_segments = quotient(n_columns + sweep.segment_columns - 1, sweep.segment_columns);
        has_new_input = side == 0 && (round == 0 || sweep.n_slices > 1);
    }

    // Its i-th unit among those of the round.
    __device__ int unit(int i) const { return side + i * unit_step; }
    __device__ int n_pieces() const { return n_units * n_segments; }

    int slice, side, unit_step;
    int first_row, n_rows, n_units;
    int first_column, n_columns, n_segments;
    bool has_new_input;
};

}  // namespace qn::cuda::program
