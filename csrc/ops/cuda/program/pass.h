// What the host tells a program's kernel. Each op is one pass.
#pragma once

#include "ops/cuda/products/vector/gemv.h"
#include "ops/cuda/program/program.h"

namespace qn::cuda::program {

// More warps would leave a thread too few registers for the decoders.
inline constexpr int kWarps = 28, kFinishers = 2, kMaxFetchers = 3;
inline constexpr int kMaxMultipliers = kWarps - kFinishers - 2;

inline constexpr int kMaxPasses = 28, kMaxDeltaNets = 4, kMaxChoices = kMaxPasses / 3;

// A block has room to convert so many chunks of each token. A gap between tokens spreads them over
// the banks.
inline constexpr int kTokenChunks = 8, kChunkInputBytes = 2 * kChunk, kTokenGap = 64;
inline constexpr int kTokenInputBytes = kTokenChunks * kChunkInputBytes + kTokenGap;

inline constexpr int kTokenStride = Exchange::kTokenFloats;  // of published results

// The finishers' threads that each of a block's tokens gets.
constexpr int token_finishers(int n_tokens) {
    return kFinishers * 32 >> ((n_tokens > 1) + (n_tokens > 2) + (n_tokens > 4));
}

// The delta net's state is dealt out in parts, each some rows of one head.
inline constexpr int kDeltaDim = 128, kPartRows = 32, kHeadParts = kDeltaDim / kPartRows;
inline constexpr int kMaxGroup = 32 / kHeadParts;  // a warp can await the parts of so many heads

// What a GPU's features and a step's size make of a program.
struct Resources {
    static Resources of(const Gpu& gpu, int n_tokens, int n_spare);

    int most_tokens;  // more are faster with a kernel for each op
    int n_blocks;
    bool has_bulk_copy;
    int n_fetchers, n_multipliers;
    int least_batch;           // fewer tokens have a crew each
    int input_bytes, n_terms;  // in shared memory, after the ring
    int piece_bytes;           // the most that a piece should have
    int window_bytes;          // the most that may be on its way, but for experts
    int ahead_bytes;           // the most that a block may send ahead to L2
};

// Here and below, a published result has its address in the exchange's first half.
struct Source {
    const float* data;
    int stride;         // between tokens
    bool is_published;  // or else an earlier kernel wrote it
};

// What all blocks have in common. A column is one chunk of one slot's input; only experts_down has
// several slots. A delta net has one for each span.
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
    int y_stride;
    uint64_t* stamp;
    // Tokens do not wait for each other. So blocks count themselves once they have read the
    // program's inputs, and a result that replaces one waits for that count.
    bool ends_reading, awaits_readers;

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
    int16_t n_tokens, token_pitch;           // of a block; between their columns, if it is a batch
    int16_t n_groups;                        // of multipliers, with one for each column of a slice
    int16_t pitch;                           // between the terms of two rows

    constexpr bool is_batch() const { return token_pitch > 0; }
    constexpr int round_turns() const { return n_slices * n_sides; }
};

// Rows that some consecutive blocks divide. Those of routed experts repeat for each slot.
//
// All that repeats for each crew: every n_crews-th block, with one token or a batch of them. Crews
// ask for the same weights at about the same time, so all but one find them in L2.
struct Share {
    int n_crews;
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
    int n_tokens, n_passes, n_delta_nets, n_choices, n_published;
    Resources resources;
    int ring_begin, ring_end, terms;  // in shared memory; launch() sets them
    Books books;
    float* exchange;  // its first word counts the readers that have ended
    Exchange::Turnover* turnovers;
    int n_turnovers;                      // a later program may have that many blocks
    bool is_plain;                        // as in ShortSpans
    DeltaArgs delta_nets[kMaxDeltaNets];  // their inputs and results are published
    Pass passes[kMaxPasses];
};

// Of a block, without the codebooks and all that Resources decides.
int fixed_shared_bytes();

void launch(Program program, void* stream);

}  // namespace qn::cuda::program
