// The vector form of the products.
#pragma once

#include <initializer_list>

#include "ops/cuda/launch.h"
#include "ops/cuda/products/products.h"

namespace qn::cuda::gemv {

inline constexpr int kTileRows = 16, kFloatTileRows = 4;
inline constexpr int kTileBytes = 48;  // of a tile's description
inline constexpr int kMaxTeamWarps = 16, kMaxTiles = 32;

// How a block divides its work and its shared memory. Tile i belongs to team i % n_teams, whose
// warps take one chunk each. Rows with more chunks than that come in several segments.
struct Layout {
    Layout() = default;
    Layout(int n_teams, int team_warps, int team_tiles, int n_tokens, const Codebooks* books,
           std::initializer_list<Matrix> matrices);

    constexpr int n_warps() const { return n_teams * team_warps; }
    constexpr int n_tiles() const { return n_teams * team_tiles; }

    // From one of its rows to the next in shared memory.
    int pitch(const Matrix& m) const;
    // The decoders read up to a word past a row.
    size_t bytes(int weight_bytes) const { return weights + weight_bytes + 16; }

    int n_teams, team_warps, team_tiles, n_segments;
    int team_reciprocal;  // 256 / team_warps, rounded up
    // Offsets; the tiles come first.
    int residuals, sums, books, scratch, weights;
    int scratch_bytes;  // a warp's
    bool has_quantized, has_floats;
    bool bulk;  // whether the copy engine fetches the rows
};

struct ProjectPlan {
    explicit ProjectPlan(const Projection& p);

    // A block has up to `tiles` of a matrix. Its first are block `first_block`'s, and so on round.
    struct Share {
        int tiles, tile_rows, first_block, pitch;
    };

    Layout layout;
    Share shares[Projection::kMaxMatrices];
    int n_blocks;
    size_t shared_bytes;
};

void project(const Projection& p, void* stream);

// What the experts' phases hand on.
struct Handover {
    Handover(const Mixture& m, void* workspace);

    int stride;
    float* hidden;    // [tokens][stride]: the SwiGLU of each slot, back to back
    Choice* choices;  // [tokens][slots]; null for a lone token, whose blocks choose for themselves
    size_t bytes;
};

// The tiles of an experts' phase are all alike. Pitches are indexed like the matrices.
struct ExpertPlan {
    static ExpertPlan up(const Mixture& m);
    static ExpertPlan down(const Mixture& m);

    Layout layout;
    int tile_rows, tile_bytes;
    int pitches[2][2];
    size_t shared_bytes;
};

void experts_up(const Mixture& m, const Handover& h, void* stream);
void experts_down(const Mixture& m, const Handover& h, void* stream);

}  // namespace qn::cuda::gemv
