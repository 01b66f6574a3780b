// The matrix form of the products.
#pragma once

#include "ops/cuda/launch.h"
#include "ops/cuda/products/convert.h"

namespace qn::cuda::gemm {

inline constexpr int kBlockRows = 128;

// The tokens that a block takes. Narrow tiles leave room for more blocks, and so for more weights
// in flight; wide ones decode each weight for more tokens.
inline constexpr int kNarrowTile = 32, kWideTile = 96, kHopperWideTile = 128;

// Of the kernels for long projections. Without warpgroup products, shared memory holds the inputs
// and their scales, the codebooks, and a chunk of each row.
inline constexpr int kLongTile = 128, kLongWarpRows = 32;
inline constexpr int kLongInputBytes = kLongTile * (kChunk + 4);
inline constexpr int kStagedHalfBytes = kChunk;  // of a row of 16-bit floats: half a chunk
constexpr bool has_halves(const Matrix& m) { return m.chunk_bytes == 2 * kStagedHalfBytes; }
size_t long_shared_bytes(const Projection& p, int block_rows);

// Blocks that share a multiprocessor hide each other's decoding and waiting.
constexpr int resident_blocks(int tile_tokens) { return tile_tokens == kNarrowTile ? 3 : 2; }

// For a warp's weights. A second one must not cost a resident block.
constexpr int n_buffers(int tile_tokens, int pitch) {
    return tile_tokens == kNarrowTile && pitch <= 208 ? 2 : 1;
}

// How blocks share out a projection. Where rows and tokens would not fill the GPU they also split
// the chunks into parts, which add_parts() sums.
struct Partition {
    Partition() = default;
    Partition(const Projection& p, Carver& carver);

    bool is_long;
    int block_rows, tile_tokens;
    MatrixBlocks row_blocks;
    int part_chunks, n_parts;
    int part_stride;  // from one token to the next
    uint16_t* inputs;
    float* scales;
    float* parts;  // [n_parts][tokens][part_stride]
};

size_t workspace_bytes(const Projection& p);
void project(const Projection& p, void* workspace, void* stream);

// A pair is one slot of one token, numbered token * n_slots + slot. A tile is up to tile_tokens
// pairs of one expert.
struct Dispatch {
    struct Tile {
        int expert, first;
    };

    // SwiGLUs and outputs are kept as halves, yet a few SwiGLUs of some models are far too large
    // for that. One above kLimit is set aside as a float, and leaves kSetAside in its place; then
    // shrink_hidden() scales its whole row down to kLimit, and the pair's weight up.
    static constexpr float kLimit = 256, kSetAside = 65504;

    Dispatch() = default;
    Dispatch(const Mixture& m, void* workspace);

    int tile_tokens;
    int n_shared_tiles, max_tiles;
    int hidden_stride, output_stride;
    uint16_t* inputs;  // [tokens]
    float* input_scale;
    uint16_t* hidden;   // [pairs], in the order of input_at()
    float* set_aside;   // like `hidden`
    unsigned* peaks;    // [pairs]: the bits of the largest value that was set aside, or zero
    uint16_t* outputs;  // [pairs]
    float* weights;     // [pairs]
    int* counts;        // the pairs of each expert, then the number of routed tiles
    int* members;       // [experts][tokens]: pairs
    Tile* tiles;
    size_t bytes;
};

void dispatch(const Mixture& m, const Dispatch& d, void* stream);
void experts_up(const Mixture& m, const Dispatch& d, void* stream);
void shrink_hidden(const Mixture& m, const Dispatch& d, void* stream);
void experts_down(const Mixture& m, const Dispatch& d, void* stream);
void combine(const Mixture& m, const Dispatch& d, void* stream);

// The kernel's argument. Its loop over chunks is the same for all three products, and is slow to
// compile, so they share one kernel and differ in how a block starts and ends.
struct Job {
    enum { kProject, kExpertsUp, kExpertsDown } role;
    int tile_tokens;
    int n_passes;  // a block's, each over new rows
    int row_room;  // in shared memory, for the buffers of one row
    Books books;
    Matrix matrices[4];
    Projection projection;
    Partition partition;
    Mixture mixture;
    Dispatch dispatch;

    // Two half chunks of inputs, the weights, two words for each token, and the codebooks.
    constexpr int shared_bytes() const {
        return tile_tokens * (2 * kChunk + 8) + kBlockRows * row_room + 16 + books.bytes;
    }
};

// The kernel over mma, and over Hopper's wgmma.
void launch_ampere(const Job& job, const Grid& grid, void* stream);
void launch_hopper(const Job& job, const Grid& grid, void* stream);

// The same two for projections of many tokens.
void launch_long(const Projection& p, const Partition& partition, void* stream);
void launch_long_hopper(const Projection& p, const Partition& partition, void* stream);

}  // namespace qn::cuda::gemm
