// What the host tells a program's kernel. Each op is one pass.
#pragma once

#include "ops/cuda/products/vector/gemv.h"
#include "ops/cuda/program/program.h"

namespace qn::cuda::program {

// More warps would leave a thread too few registers for the decoders.
inline constexpr int kWarps = 28, kFinishers = 2, kMaxFetchers = 3;
inline constexpr int kMaxMultipliers = kWarps - kFinishers - 2;

inline constexpr int kMaxPasses = 28, kMaxDeltaNets = 4, kMaxChoices = kMaxPasses / 3;
// In a block's shared memory.
inline constexpr int kInputBytes = 12 << 10, kTerms = 1920;

// The delta net's state is dealt out in parts, each some rows of one head.
inline constexpr int kDeltaDim = 128, kPartRows = 32, kHeadParts = kDeltaDim / kPartRows;

// What a GPU's features make of a block.
struct Resources {
    static Resources of(const Gpu& gpu);

    bool has_bulk_copy;
    int n_fetchers, n_multipliers;
    int piece_bytes;   // the most that a piece should have
    int window_bytes;  // the most that may be on its way, but for experts
};

// Here and below, a published result has its address in the exchange's first half.
struct Source {
    const float* data;
    bool is_published;  // or else an earlier kernel wrote it
};

// What all blocks have in common. A column is one chunk of one slot's input; only experts_down has
// several slots.
struct Work {
    enum Kind { kProject, kGated, kExpertsDown, kDeltaNet } kind;
    int delta_net;  // an index into Program::delta_nets
    Source x, residual;
    const float* norm;
    // After a delta net x still lacks the factor of each head's norm. This holds each part's sum of
    // squares at the index of its first row, and `normed` is the net's result.
    const float* squares;
    float* normed;
    float eps;
    int n_in, n_out, n_chunks, n_slots;
    int n_experts, n_used, choice;       // choices of experts are numbered through the program
    const float *logits, *shared_logit;  // published; null without experts
    float* published;                    // null in the last pass
    float* y;                            // null, as is `normed`, if a later op would overwrite it
    uint64_t* stamp;

    constexpr int n_columns() const { return n_slots * n_chunks; }
};

// A matrix, and how its pieces lie in shared memory. A piece is one segment of a tile of rows.
struct Strip {
    const uint8_t* data;
    int64_t expert_bytes;
    float scale;
    ggml_type type;
    int row_bytes, chunk_bytes, tile_rows;
    gemv::Tiling tiling;
    bool is_segmented;  // or else pieces hold whole rows, which the copy engine takes in few runs
    uint8_t max_skew;   // of a row's segment, from a 16-byte unit

    constexpr bool is_quantized() const { return tile_rows == gemv::kTileRows; }
};

// How a block goes through its rows: in rounds, whose terms fit in shared memory. A round takes a
// turn for each slice of the columns, and two if gate and up differ in type.
struct Sweep {
    int16_t round_rows, n_slices, n_sides;
    int16_t slice_columns, segment_columns;  // a segment lies within one slice and one slot
    int16_t n_groups;                        // of multipliers, with one for each column of a slice
    int16_t pitch;                           // between the terms of two sums

    constexpr int round_turns() const { return n_slices * n_sides; }
};

// Rows that some consecutive blocks divide. Those of routed experts repeat for each slot.
struct Share {
    int first_block, slot_blocks, block_rows, n_rows;
    int offset;  // of row 0 in the result
    Sweep sweep;
};

// Share i has strip i. Its second strip is i + 2 if it is gated, and the last slot's in
// experts_down.
struct alignas(16) Pass : Work {
    Strip strips[Projection::kMaxMatrices];
    Share shares[Projection::kMaxMatrices];
    int n_shares;
};

struct Program {
    int n_passes, n_delta_nets, n_choices, n_published;
    Resources resources;
    int ring_begin, ring_end;  // in shared memory; launch() sets them
    Books books;
    float* exchange;
    Exchange::Turnover* turnovers;
    DeltaArgs delta_nets[kMaxDeltaNets];  // their inputs are published
    Pass passes[kMaxPasses];
};

void launch(Program program, void* stream);

}  // namespace qn::cuda::program
