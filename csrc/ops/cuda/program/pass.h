// What the host tells a program's kernel. An op is one pass, or several if its weights would not
// fit in shared memory at once.
#pragma once

#include "ops/cuda/products/vector/gemv.h"
#include "ops/cuda/program/program.h"

namespace qn::cuda::program {

// A block's warps. Two more are the planner and the fetcher.
inline constexpr int kMultipliers = 24, kFinishers = 2, kWarps = kMultipliers + kFinishers + 2;

inline constexpr int kMaxPasses = 28, kMaxDeltaNets = 4;
// A piece is one tile of one matrix, with whole rows.
inline constexpr int kMaxPieces = 160, kMaxPassPieces = 32;
// A block's shared memory.
inline constexpr int kWeightBytes = 180 << 10, kInputBytes = 12 << 10, kTerms = 1920;

// The delta net's state is dealt out in parts, each some rows of one head.
inline constexpr int kDeltaDim = 128, kPartRows = 32, kHeadParts = kDeltaDim / kPartRows;

// Here and below, a published result has its address in the exchange's first half.
struct Source {
    const float* data;
    bool is_published;  // or else an earlier kernel wrote it
};

// What all blocks have in common. A column is one chunk of one slot's input; only experts_down has
// several slots.
struct Work {
    enum Kind { kProject, kExpertsUp, kExpertsDown, kDeltaNet } kind;
    int delta_net;  // an index into Program::delta_nets
    Source x, residual;
    const float* norm;
    // After a delta net x still lacks the factor of each head's norm. This holds each part's
    // sum of squares at the index of its first row, and `normed` is the net's result.
    const float* squares;
    float* normed;
    float eps;
    int n_in, n_out, n_chunks, n_slots;
    int n_groups;                        // of warps, with one for each column
    int pitch;                           // between the terms of two sums
    const float *logits, *shared_logit;  // published
    int n_experts, n_used;
    bool from_top;         // products fill the weights' memory from its two ends in turn
    float *published, *y;  // y and `normed` are null if a later op would overwrite them
    uint64_t* stamp;

    constexpr int n_columns() const { return n_slots * n_chunks; }
};

struct Strip {
    const uint8_t* data;
    int64_t expert_bytes;
    ggml_type type;
    int row_bytes, chunk_bytes, tile_rows;
    gemv::Tiling tiling;

    constexpr bool is_quantized() const { return tile_rows == gemv::kTileRows; }
};

// Rows that some consecutive blocks divide. Those of routed experts repeat for each slot.
struct Share {
    int first_block, slot_blocks, block_rows;
    int first_row, end_row;
    int offset;  // of row 0 in the result
};

// Share i has strip i. Its second strip is i + 2 in experts_up, and the last slot's in
// experts_down.
struct alignas(16) Pass : Work {
    Strip strips[Projection::kMaxMatrices];
    Share shares[Projection::kMaxMatrices];
    int n_shares;
};

struct Program {
    int n_passes;
    const Codebooks* books;
    float* published;
    int* halves;
    DeltaArgs delta_nets[kMaxDeltaNets];  // their inputs are published
    Pass passes[kMaxPasses];
};

void launch(const Program& program, void* stream);

}  // namespace qn::cuda::program
