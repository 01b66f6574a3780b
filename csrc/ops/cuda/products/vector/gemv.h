// The vector form of the products.
#pragma once

#include <initializer_list>

#include "ops/cuda/launch.h"
#include "ops/cuda/products/products.h"

namespace qn::cuda::gemv {

inline constexpr int kTileRows = 16, kFloatTileRows = 4;
// Warps that multiply; a block has one more, its helper. That many leave 72 registers to a thread,
// and with fewer the decoders spill.
inline constexpr int kMaxWarps = 27;
inline constexpr int kWarpChunks = 2;  // the most that a warp takes at once

constexpr int tile_rows(const Matrix& m) { return m.quantized ? kTileRows : kFloatTileRows; }

// How a matrix's tiles lie in shared memory. Each comes in 2^log_copies copies of consecutive rows,
// `pitch` apart. Copies move 16-byte units, so each keeps the skew of its first row.
struct Tiling {
    // For whole rows, or else for a segment of each.
    static Tiling of(const Matrix& m, int segment_chunks = 0);

    int log_copies, copy_rows, pitch;

    constexpr int tile_bytes() const { return pitch << log_copies; }
};

// How a block divides its work and its shared memory. A team of warps takes n_rows of one matrix,
// and each warp some chunks of them. Rows longer than that come in several segments.
struct Layout {
    Layout() = default;
    Layout(int n_teams, int team_warps, int warp_chunks, std::initializer_list<Matrix> matrices);

    Tiling place(const Matrix& m, int n_rows);
    // Call it once all matrices are placed. There are n_sums sums of n_terms each.
    void finish(int n_sums, int n_terms, const Books& books, int weight_bytes);
    // The same, for tiles that stream through as many buffers as fit in `room`, and at least two.
    void finish_streaming(int n_sums, int n_terms, const Books& books, int buffer_bytes, int room);

    constexpr bool streams() const { return n_buffers < team_tiles; }
    constexpr int n_warps() const { return n_teams * team_warps; }
    constexpr int segment_chunks() const { return team_warps * warp_chunks; }
    Grid grid(dim3 blocks, bool with_shortlist = false) const {
        return {blocks, 32 * (n_warps() + 1), bytes + with_shortlist * sizeof(Shortlist)};
    }

    int n_teams, team_warps, warp_chunks, n_segments;
    int team_tiles, log_copies;  // the most of any matrix
    int n_buffers;               // of a team, each for a tile
    int terms;  // from one sum to the next: whole eights, and four more against bank conflicts
    int sums, books, scratch, weights, bytes;  // offsets; the buffers' barriers come first
    int chunk_scratch;
    bool bulk;  // whether the copy engine fetches the rows
};

// A block takes some rows of one matrix.
struct ProjectPlan {
    explicit ProjectPlan(const Projection& p);

    Layout layout;
    MatrixBlocks blocks;
    int block_rows[Projection::kMaxMatrices];
    Tiling tilings[Projection::kMaxMatrices];
};

void project(const Projection& p, void* stream);

// What the experts' first phase hands to the second.
struct Handover {
    Handover(const Mixture& m, void* workspace);

    int stride;
    float* hidden;    // [tokens][stride]: the SwiGLU of each slot, back to back
    Choice* choices;  // [tokens][slots]; null for a lone token, whose blocks choose for themselves
    size_t bytes;
};

struct ExpertPlan {
    static ExpertPlan up(const Mixture& m);
    static ExpertPlan down(const Mixture& m);

    Layout layout;
    int block_rows[2];  // by kind
    int team_bytes;
    Tiling tilings[2][2];  // of gate and up, or of down alone; by kind
};

void experts_up(const Mixture& m, const Handover& h, void* stream);
void experts_down(const Mixture& m, const Handover& h, void* stream);

}  // namespace qn::cuda::gemv
