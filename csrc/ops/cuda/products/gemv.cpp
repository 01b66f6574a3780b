// Plans the vector form's blocks.
//
// A kernel's weights arrive while earlier ones run only if all its blocks are resident beside
// theirs. So one token's kernel has about one block for each multiprocessor, which also converts
// the input the fewest times. Where that cannot hold the weights, blocks are small enough for
// several to share a multiprocessor and hide each other's waiting.
#include "ops/cuda/products/gemv.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace qn::cuda::gemv {
namespace {

constexpr int kMaxWarps = 16, kMaxDownWarps = 32;

// As few warps as need no more segments for `n_chunks` than `most` would.
int even_warps(int n_chunks, int most) { return ceil_div(n_chunks, ceil_div(n_chunks, most)); }

int tile_rows(std::initializer_list<Matrix> matrices) {
    const auto is_float = [](const Matrix& m) { return m.n_out > 0 && !m.quantized; };
    return std::any_of(matrices.begin(), matrices.end(), is_float) ? kFloatTileRows : kTileRows;
}

size_t lone_block_bytes() { return current_gpu().shared_bytes * knob("LONE", 72) / 100; }
size_t small_block_bytes() {
    return std::max<size_t>(current_gpu().shared_bytes * knob("SMALL", 32) / 100, 48 << 10);
}

}  // namespace

Layout::Layout(int n_teams, int team_warps, int team_tiles, int n_tokens,
               const Codebooks* codebooks, std::initializer_list<Matrix> matrices)
    : n_teams(n_teams),
      team_warps(team_warps),
      team_tiles(team_tiles),
      n_segments(0),
      team_reciprocal(ceil_div(256, team_warps)),
      has_quantized(false),
      has_floats(false),
      bulk(current_gpu().capability >= 90 && knob("BULK", 1)) {
    for (const Matrix& m : matrices) {
        if (m.n_out == 0) continue;
        n_segments = std::max(n_segments, ceil_div(m.n_chunks(), team_warps));
        (m.quantized ? has_quantized : has_floats) = true;
    }
    residuals = n_tiles() * kTileBytes;
    sums = residuals + n_tokens * n_tiles() * kTileRows * int(sizeof(float));
    books = sums + n_tokens * (team_tiles + 1) * n_warps() * kTileRows * int(sizeof(float));
    scratch = books + codebook_bytes(codebooks);
    scratch_bytes = kChunk * (has_floats ? 6 : 2);
    weights = scratch + n_warps() * scratch_bytes;
}

// Copies move 16-byte units and keep a row's skew. An odd number of units spreads rows over the
// banks.
int Layout::pitch(const Matrix& m) const {
    const int bytes = std::min(m.row_bytes, team_warps * m.chunk_bytes);
    return round_up(bytes + 16 - std::gcd(16, std::gcd(m.row_bytes, bytes)), 16) | 16;
}

ProjectPlan::ProjectPlan(const Projection& p) : shares{} {
    const Matrix* m = p.matrices;
    const int n_chunks = m[0].n_chunks();
    // Deals each matrix out over `blocks`. Returns whether a block stays within `budget`.
    const auto deal = [&](int blocks, int team_warps, size_t budget) {
        const Layout probe(1, team_warps, 0, 0, nullptr, {});
        std::vector<int> tiles(blocks), bytes(blocks);
        n_blocks = 0;
        for (int i = 0; i < p.n_matrices; ++i) {
            const int rows = tile_rows({m[i]}), n_tiles = ceil_div(m[i].n_out, rows);
            const Share s =
                shares[i] = {ceil_div(n_tiles, blocks), rows, n_blocks % blocks, probe.pitch(m[i])};
            for (int first = 0; first < n_tiles; first += s.tiles, ++n_blocks) {
                const int count = std::min(s.tiles, n_tiles - first);
                tiles[n_blocks % blocks] += count;
                bytes[n_blocks % blocks] += count * rows * s.pitch;
            }
        }
        n_blocks = std::min(n_blocks, blocks);
        const int most = *std::max_element(tiles.begin(), tiles.end());
        const int n_teams =
            std::min(most, blocks > current_gpu().n_sms ? knob("P_TEAMS2", 1) : knob("P_TEAMS", 2));
        layout = Layout(std::min(n_teams, kMaxWarps / team_warps), team_warps,
                        ceil_div(most, std::min(n_teams, kMaxWarps / team_warps)), p.input.n_tokens,
                        p.input.books, {m[0], m[1], m[2], m[3]});
        shared_bytes = layout.bytes(*std::max_element(bytes.begin(), bytes.end()));
        return layout.n_tiles() <= kMaxTiles && shared_bytes <= budget;
    };

    int team_warps = even_warps(n_chunks, knob("P_WARPS", kMaxTeamWarps));
    if (deal(current_gpu().n_sms, team_warps, lone_block_bytes())) return;
    int n_tiles = 0;
    for (int i = 0; i < p.n_matrices; ++i) n_tiles += ceil_div(m[i].n_out, tile_rows({m[i]}));
    for (int tiles = 8; tiles > 1; --tiles) {
        if (deal(ceil_div(n_tiles, tiles), team_warps, small_block_bytes())) return;
    }
    while (!deal(n_tiles, team_warps, small_block_bytes())) {
        team_warps = even_warps(n_chunks, team_warps - 1);
    }
}

Handover::Handover(const Mixture& m, void* workspace)
    : stride(m.n_used * m.gate[Mixture::kRouted].n_out + m.gate[Mixture::kShared].n_out) {
    const int n_tokens = m.input.n_tokens;
    Carver carver(workspace);
    hidden = carver.take<float>(size_t(n_tokens) * stride);
    choices = n_tokens > 1 ? carver.take<Choice>(n_tokens * m.n_slots()) : nullptr;
    bytes = carver.used();
}

// One team has the tiles of gate, and the other those of up.
ExpertPlan ExpertPlan::up(const Mixture& m) {
    const std::initializer_list<Matrix> all{m.gate[0], m.gate[1], m.up[0], m.up[1]};
    ExpertPlan plan{};
    plan.tile_rows = gemv::tile_rows(all);
    const auto fits = [&](int team_warps, int team_tiles, size_t budget) {
        const int n_teams = knob("U_TEAMS", 2);
        plan.layout = Layout(n_teams, team_warps, team_tiles * 2 / n_teams, 1, m.input.books, all);
        plan.tile_bytes = 0;
        for (int i = 0; i < 4; ++i) {
            const int pitch = plan.pitches[i / 2][i % 2] = plan.layout.pitch(all.begin()[i]);
            plan.tile_bytes = std::max(plan.tile_bytes, plan.tile_rows * pitch);
        }
        plan.shared_bytes = plan.layout.bytes(2 * team_tiles * plan.tile_bytes);
        return 2 * team_tiles <= kMaxTiles && plan.shared_bytes <= budget;
    };
    const int n_chunks = m.gate[0].n_chunks();
    int team_warps = even_warps(n_chunks, kMaxWarps / 2);
    const int slot_blocks = current_gpu().n_sms / (m.n_slots() * m.input.n_tokens);
    const int slot_tiles = ceil_div(std::max(m.gate[0].n_out, m.gate[1].n_out), plan.tile_rows);
    if (slot_blocks > 0 && fits(team_warps, ceil_div(slot_tiles, slot_blocks), lone_block_bytes()))
        return plan;
    for (int tiles = std::min(slot_tiles, knob("U_TILES", 4)); tiles > 1; tiles /= 2) {
        if (fits(team_warps, tiles, current_gpu().shared_bytes * 2 / 5)) return plan;
    }
    while (!fits(team_warps, 1, current_gpu().shared_bytes / 2)) {
        team_warps = even_warps(n_chunks, team_warps - 1);
    }
    return plan;
}

// Each slot has a team and a tile.
ExpertPlan ExpertPlan::down(const Mixture& m) {
    const std::initializer_list<Matrix> all{m.down[0], m.down[1]};
    const int n_chunks = std::max(m.down[0].n_chunks(), m.down[1].n_chunks());
    int team_warps =
        even_warps(n_chunks, std::min(kMaxTeamWarps, knob("D_WARPS", kMaxDownWarps) / m.n_slots()));
    ExpertPlan plan{};
    plan.tile_rows = gemv::tile_rows(all);
    while (true) {
        plan.layout = Layout(m.n_slots(), team_warps, 1, 1, m.input.books, all);
        for (int kind = 0; kind < 2; ++kind)
            plan.pitches[0][kind] = plan.layout.pitch(m.down[kind]);
        plan.tile_bytes = plan.tile_rows * plan.pitches[0][Mixture::kRouted];
        const int shared_tile = plan.tile_rows * plan.pitches[0][Mixture::kShared];
        plan.shared_bytes = plan.layout.bytes(m.n_used * plan.tile_bytes + shared_tile);
        if (plan.shared_bytes <= current_gpu().shared_bytes) return plan;
        team_warps > 1 ? team_warps /= 2 : plan.tile_rows /= 2;
    }
}

}  // namespace qn::cuda::gemv
