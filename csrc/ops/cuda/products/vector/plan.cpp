// Plans the vector form's blocks.
//
// A kernel's weights arrive while earlier ones run only if its blocks are resident beside theirs.
// So one token's kernel fits on the GPU at once, in about half of its registers and shared memory.
#include "ops/cuda/products/vector/gemv.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace qn::cuda::gemv {
namespace {

// As few warps as need no more segments for `n_chunks` than `most` would.
int even_warps(int n_chunks, int most) { return ceil_div(n_chunks, ceil_div(n_chunks, most)); }

int strip_bytes(const Matrix& m, const Tiling& tiling, int n_rows) {
    return ceil_div(n_rows, tile_rows(m)) * tiling.tile_bytes();
}

// Whether their rows lie alike in shared memory.
bool is_like(const Matrix& a, const Matrix& b) {
    return a.type == b.type && a.expert_bytes == b.expert_bytes && a.places == b.places &&
           (a.data - b.data) % 16 == 0;
}

// A batch's blocks live for many tiles, as starting one takes longer than a tile does to arrive.
constexpr int kMaxStreamedRows = 256;  // of gate and up together, or of down

bool may_stream(const Mixture& m) { return m.input.n_tokens > 1 && current_gpu().has_bulk_copy; }

// A share of a multiprocessor's shared memory.
int budget(int percent) { return int(current_gpu().shared_bytes) * percent / 100; }

}  // namespace

Tiling Tiling::of(const Matrix& m, int segment_chunks) {
    // The copy engine is slow to take many copies, but rows that lie a multiple of 32 bytes apart
    // meet in the banks. Copies an odd number of units apart spread them out. Formats that are read
    // 16 bytes at a time have only two rows in the banks at once.
    int n_copies = m.quantized ? std::max(std::gcd(m.row_bytes, 128) / 16, 1) : 1;
    if (m.span == m.chunk_bytes) n_copies = std::min(n_copies, 2);
    if (segment_chunks) n_copies = tile_rows(m);
    Tiling tiling{0, tile_rows(m) / n_copies, 0};
    while (1 << tiling.log_copies < n_copies) ++tiling.log_copies;
    const int row_bytes =
        segment_chunks ? std::min(m.row_bytes, segment_chunks * m.chunk_bytes) : m.row_bytes;
    const int bytes = tiling.copy_rows * row_bytes;
    tiling.pitch = round_up(bytes + (m.span > m.chunk_bytes ? 14 : 0), 16) | 16;
    return tiling;
}

Layout::Layout(int n_teams, int team_warps, int warp_chunks, std::initializer_list<Matrix> matrices)
    : Layout{} {
    this->n_teams = n_teams, this->team_warps = team_warps, this->warp_chunks = warp_chunks;
    bulk = current_gpu().has_bulk_copy;
    for (const Matrix& m : matrices) {
        n_segments = std::max(n_segments, ceil_div(m.n_chunks(), segment_chunks()));
    }
}

Tiling Layout::place(const Matrix& m, int n_rows) {
    if (m.n_out == 0) return {};
    const Tiling tiling = Tiling::of(m, n_segments > 1 ? segment_chunks() : 0);
    team_tiles = std::max(team_tiles, ceil_div(n_rows, tile_rows(m)));
    log_copies = std::max(log_copies, tiling.log_copies);
    chunk_scratch = std::max(chunk_scratch, kChunk * (m.quantized ? 2 : 4));
    return tiling;
}

void Layout::finish(int n_sums, int n_terms, const Books& codebooks, int weight_bytes) {
    n_buffers = team_tiles;
    terms = round_up(n_terms, 8) + 4;
    sums = n_teams * team_tiles * 16;
    books = sums + (1 + n_sums) * terms * int(sizeof(float));
    scratch = books + codebooks.bytes;
    weights = scratch + n_warps() * warp_chunks * chunk_scratch;
    bytes = weights + weight_bytes + 16;  // the decoders read a word past a row
}

void Layout::finish_streaming(int n_sums, int n_terms, const Books& codebooks, int buffer_bytes,
                              int room) {
    finish(n_sums, n_terms, codebooks, 0);
    constexpr int kMaxBuffers = 16;  // each needs a thread to set up its barriers
    n_buffers = std::min(std::clamp((room - bytes) / buffer_bytes, 2, kMaxBuffers), team_tiles);
    bytes += n_buffers * buffer_bytes;
}

ProjectPlan::ProjectPlan(const Projection& p) : block_rows{}, tilings{} {
    const Matrix* m = p.matrices;
    const int n_chunks = m[0].n_chunks();
    const int n_rows = m[0].n_out + m[1].n_out + m[2].n_out + m[3].n_out;
    // Two blocks for each multiprocessor, and no more rows than the helper can finish.
    const int wanted = std::min(ceil_div(n_rows * p.input.n_tokens, 2 * current_gpu().n_sms), 64);
    const int room = std::max(budget(26), 40 << 10);
    for (int n_warps = even_warps(n_chunks, wanted > kTileRows ? 10 : 16);;) {
        layout = Layout(1, n_warps, 1, {m[0]});
        blocks = {};
        int weight_bytes = 0;
        for (int i = 0; i < p.n_matrices; ++i) {
            const int tile = tile_rows(m[i]), fit = room / layout.place(m[i], tile).tile_bytes();
            block_rows[i] = tile * std::clamp(fit, 1, ceil_div(wanted, tile));
            tilings[i] = layout.place(m[i], block_rows[i]);
            weight_bytes = std::max(weight_bytes, strip_bytes(m[i], tilings[i], block_rows[i]));
            blocks.add(i, ceil_div(m[i].n_out, block_rows[i]));
        }
        const int most_rows =
            round_up(*std::max_element(block_rows, block_rows + p.n_matrices), kTileRows);
        layout.finish(most_rows, n_warps, p.input.books, weight_bytes);
        if (layout.bytes <= budget(48)) return;
        n_warps = even_warps(n_chunks, n_warps - 1);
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

// One team takes gate and then up, with the same inputs. Unlike matrices need a team each, and so
// do a lone token's codebooks, which one team would decode slower than they arrive.
ExpertPlan ExpertPlan::up(const Mixture& m) {
    const Matrix &routed = m.gate[Mixture::kRouted], &shared = m.gate[Mixture::kShared];
    const int n_chunks = routed.n_chunks(), tile = tile_rows(routed);
    const int slot_tiles = ceil_div(routed.n_out, tile);
    const bool are_alike = is_like(routed, m.up[0]) && is_like(shared, m.up[1]);
    const bool streams = may_stream(m) && are_alike;
    // Three streaming blocks share a multiprocessor.
    const int slot_blocks =
        (streams ? 3 : 1) * current_gpu().n_sms / (m.n_slots() * m.input.n_tokens);
    const int n_teams = !are_alike || (!streams && slot_blocks && routed.book_bytes) ? 2 : 1;
    const int most_tiles = streams ? kMaxStreamedRows / 2 / tile : slot_blocks ? 4 : 2;
    int n_rows = tile * std::min(ceil_div(slot_tiles, std::max(slot_blocks, 1)), most_tiles);
    for (int n_warps = even_warps(n_chunks, std::min(kMaxWarps / n_teams, 16));;) {
        ExpertPlan plan{Layout(n_teams, n_warps, 1, {routed}), {n_rows, n_rows}, 0, {}};
        // Low-bit files give the shared expert several times the bits. It gets that many more
        // blocks.
        if (shared.row_bytes > routed.row_bytes) {
            const int fit = n_rows * routed.row_bytes / shared.row_bytes / tile_rows(shared);
            plan.block_rows[Mixture::kShared] = std::max(fit, 1) * tile_rows(shared);
        }
        int tile_bytes = 0;
        for (int i = 0; i < 4; ++i) {
            const Matrix& w = (i < 2 ? m.gate : m.up)[i % 2];
            const int rows = plan.block_rows[i % 2];
            const Tiling tiling = plan.tilings[i / 2][i % 2] = plan.layout.place(w, rows);
            plan.team_bytes = std::max(plan.team_bytes, strip_bytes(w, tiling, rows));
            tile_bytes = std::max(tile_bytes, tiling.tile_bytes());
        }
        plan.layout.team_tiles *= 2 / n_teams;
        const int n_sums = 2 * round_up(n_rows, kTileRows);
        if (streams && plan.layout.n_segments == 1) {
            plan.layout.finish_streaming(n_sums, n_warps, m.input.books, tile_bytes, budget(32));
        } else {
            plan.layout.finish(n_sums, n_warps, m.input.books, 2 * plan.team_bytes);
        }
        if (plan.layout.bytes <= std::max(budget(62), 90 << 10)) return plan;
        if (n_rows > tile) {
            n_rows -= tile;
        } else {
            n_warps = even_warps(n_chunks, n_warps - 1);
        }
    }
}

namespace {

// One block for each multiprocessor, and a warp for each chunk. The teams must keep in step.
std::optional<ExpertPlan> streaming_down(const Mixture& m) {
    const Matrix &routed = m.down[Mixture::kRouted], &shared = m.down[m.has_shared()];
    const int n_chunks = routed.n_chunks(), tile = tile_rows(routed),
              n_terms = m.n_slots() * n_chunks;
    if (!may_stream(m) || n_terms > kMaxWarps || shared.n_chunks() != n_chunks ||
        tile_rows(shared) != tile)
        return {};
    const int token_blocks = std::max(current_gpu().n_sms / m.input.n_tokens, 1);
    const int n_rows =
        std::min(round_up(ceil_div(routed.n_out, token_blocks), tile), kMaxStreamedRows);
    ExpertPlan plan{Layout(m.n_slots(), n_chunks, 1, {routed}), {n_rows, n_rows}, 0, {}};
    Tiling* const tilings = plan.tilings[0];
    for (int kind = 0; kind < 2; ++kind) tilings[kind] = plan.layout.place(m.down[kind], n_rows);
    // With few tokens it gains more by starting beside the first phase than by further buffers.
    const int room = budget(m.input.n_tokens <= 4 ? 45 : 90);
    plan.layout.finish_streaming(round_up(n_rows, kTileRows), n_terms, m.input.books,
                                 m.n_used * tilings[0].tile_bytes() + tilings[1].tile_bytes(),
                                 room);
    plan.team_bytes = plan.layout.n_buffers * tilings[0].tile_bytes();
    if (plan.layout.bytes > budget(100)) return {};
    return plan;
}

}  // namespace

// Each slot has a team.
ExpertPlan ExpertPlan::down(const Mixture& m) {
    if (const auto plan = streaming_down(m)) return *plan;
    const int n_chunks = std::max(m.down[0].n_chunks(), m.down[1].n_chunks());
    int warp_chunks = std::min(n_chunks, kWarpChunks);
    int n_warps = even_warps(ceil_div(n_chunks, warp_chunks), kMaxWarps / m.n_slots());
    ExpertPlan plan{};
    const int n_rows = plan.block_rows[0] = plan.block_rows[1] = tile_rows(m.down[0]);
    while (true) {
        plan.layout = Layout(m.n_slots(), n_warps, warp_chunks, {m.down[0], m.down[1]});
        int bytes[2];
        for (int kind = 0; kind < 2; ++kind) {
            plan.tilings[0][kind] = plan.layout.place(m.down[kind], n_rows);
            bytes[kind] = strip_bytes(m.down[kind], plan.tilings[0][kind], n_rows);
        }
        plan.team_bytes = bytes[Mixture::kRouted];
        plan.layout.finish(round_up(n_rows, kTileRows), m.n_slots() * plan.layout.segment_chunks(),
                           m.input.books, m.n_used * plan.team_bytes + bytes[Mixture::kShared]);
        if (plan.layout.bytes + int(sizeof(Shortlist)) <= budget(100) || n_warps * warp_chunks == 1)
            return plan;
        n_warps > 1 ? --n_warps : --warp_chunks;
    }
}

}  // namespace qn::cuda::gemv
