#include "ops/cuda/program/partition.h"

#include <algorithm>

namespace qn::cuda::program {
namespace {

// Rows that blocks of their own will take, from two matrices or from one that is named twice.
struct Demand {
    Matrix first, second;
    int n_dense_rows;  // of the whole product, that all tokens need; none for routed experts
    int offset = 0, n_repeats = 1;
};

// Pieces start on a 16-byte unit if they start on a multiple of this many rows. A batch's time
// goes to decoding, which is by whole tiles.
int granule(const Matrix& m, const Sweep& sweep) {
    return m.quantized && !sweep.is_batch() ? gemv::kTileRows / 2 : gemv::tile_rows(m);
}

bool is_aligned(const Matrix& m, bool has_experts) {
    return (uintptr_t(m.data) | (has_experts ? m.expert_bytes : 0)) % 16 == 0;
}

Strip strip_of(const Matrix& m, const Sweep& sweep, const Resources& resources) {
    const bool is_segmented = !resources.has_bulk_copy || sweep.segment_columns < m.n_chunks();
    return {m.data,
            m.expert_bytes,
            m.scale,
            m.type,
            m.row_bytes,
            m.chunk_bytes,
            gemv::tile_rows(m),
            gemv::Tiling::of(m, is_segmented ? sweep.segment_columns : 0),
            is_segmented,
            uint8_t(is_segmented && m.span > m.chunk_bytes ? 14 : 0)};
}

// The size of the fewest parts, as even as can be, into which `count` splits with `most` in each.
int even_part(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

// How many tokens a block should take at once. A batch decodes a weight once for all of them, but
// that takes as long as kBatchCost tokens of a crew, and every block must convert them all.
constexpr float kBatchCost = 2.5;

int batch_size(const Work& work, const Demand& demand, int n_tokens, const Resources& resources) {
    constexpr int kFewTiles = 70;  // of one chunk, for a block
    const int64_t n_tiles =
        int64_t(demand.n_dense_rows) / gemv::kTileRows * work.n_chunks * n_tokens;
    // A shared expert leaves more blocks to the routed ones.
    const bool pays = work.n_experts > 0 ? n_tiles > 0 : n_tiles > kFewTiles * resources.n_blocks;
    const int room =
        resources.input_bytes / (round_up(work.n_chunks, 4) * kChunkInputBytes + kTokenGap);
    if (!pays || !work.norm || work.residual.data || !demand.first.quantized ||
        work.n_chunks > resources.n_multipliers || room == 0)
        return 1;
    const int size = even_part(n_tokens, room);
    return size >= resources.least_batch ? size : 1;
}

Sweep sweep_of(const Work& work, const Demand& demand, int n_tokens, const Resources& resources) {
    const Matrix &first = demand.first, &second = demand.second;
    const int tile_rows = gemv::tile_rows(first), n_columns = work.n_columns();
    const int widest = std::min(resources.n_multipliers,
                                resources.input_bytes / (kChunk * (first.quantized ? 2 : 4)));
    const int tile_chunk_bytes = tile_rows * std::max(first.chunk_bytes, second.chunk_bytes);
    const int longest = std::clamp(resources.piece_bytes / tile_chunk_bytes, 1, widest);
    int slice = even_part(n_columns, widest), segment = even_part(slice, longest);
    if (work.n_slots > 1) {
        for (segment = longest; work.n_chunks % segment != 0;) --segment;
        slice = segment * even_part(n_columns / segment, widest / segment);
    }

    const bool is_gated = work.kind == Work::kGated;
    const int token_pitch = round_up(slice, 4);
    const int pitch = n_tokens * token_pitch | 4;  // an odd number of 16-byte units
    int round_rows = resources.n_terms / pitch / (is_gated ? 2 : 1) / tile_rows * tile_rows;
    // A finisher's thread holds one residual.
    if (work.residual.data) round_rows = std::min(round_rows, token_finishers(n_tokens));
    return {int16_t(round_rows),
            int16_t(ceil_div(n_columns, slice)),
            int16_t(is_gated && first.type != second.type ? 2 : 1),
            int16_t(slice),
            int16_t(segment),
            int16_t(n_tokens),
            int16_t(n_tokens > 1 ? token_pitch : 0),
            int16_t(resources.n_multipliers / slice),
            int16_t(pitch)};
}

// Gives blocks as little work as will do. Returns whether there are enough blocks.
bool deal(Pass& pass, const std::vector<Demand>& demands, int n_most) {
    const auto grown_work = [&](int i) {
        const Demand& d = demands[i];
        const Share& share = pass.shares[i];
        return float(share.block_rows + granule(d.first, share.sweep)) *
               float(d.first.row_bytes + d.second.row_bytes) *
               (share.sweep.is_batch() ? kBatchCost : 1);
    };
    while (true) {
        int n_blocks = 0, lightest = -1;
        for (int i = 0; i < pass.n_shares; ++i) {
            Share& share = pass.shares[i];
            share.first_block = n_blocks;
            share.slot_blocks = ceil_div(share.n_rows, share.block_rows);
            n_blocks += share.slot_blocks * demands[i].n_repeats * share.n_crews;
            if (share.slot_blocks > 1 && (lightest < 0 || grown_work(i) < grown_work(lightest)))
                lightest = i;
        }
        if (n_blocks <= n_most) return true;
        if (lightest < 0) return false;
        pass.shares[lightest].block_rows +=
            granule(demands[lightest].first, pass.shares[lightest].sweep);
    }
}

// `pass` has its kind, slots, experts, norm and residual.
std::optional<Pass> divide(Pass pass, const std::vector<Demand>& demands, int n_tokens,
                           const Resources& resources) {
    const Matrix& leader = demands[0].first;
    pass.n_in = leader.n_in, pass.n_chunks = leader.n_chunks(), pass.n_out = leader.n_out;
    for (const Demand& d : demands) {
        for (const Matrix& m : {d.first, d.second}) {
            if (m.n_in != pass.n_in || m.quantized != d.first.quantized || m.places ||
                (m.takes_scale && pass.n_experts > 0) || !is_aligned(m, pass.n_experts > 0))
                return {};
        }
        const int i = pass.n_shares++;
        const Sweep sweep = sweep_of(pass, d, batch_size(pass, d, n_tokens, resources), resources);
        pass.shares[i] = {ceil_div<int>(n_tokens, sweep.n_tokens),
                          0,
                          0,
                          granule(d.first, sweep),
                          d.first.n_out,
                          d.offset,
                          sweep};
        pass.strips[i] = strip_of(d.first, sweep, resources);
        if (pass.kind != Work::kProject)
            pass.strips[i + (pass.kind == Work::kGated ? 2 : 1)] =
                strip_of(d.second, sweep, resources);
    }
    if (!deal(pass, demands, resources.n_blocks)) return {};
    return pass;
}

Pass blank(Work::Kind kind, const float* norm, const float* residual = nullptr) {
    Pass pass{};
    pass.kind = kind, pass.n_slots = 1, pass.norm = norm, pass.residual.data = residual;
    return pass;
}

}  // namespace

std::optional<Pass> partition(const Projection& p, const Resources& resources) {
    std::vector<Demand> demands;
    for (int i = 0; i < p.n_matrices; ++i)
        demands.push_back({p.matrices[i], p.matrices[i], p.width(), p.offsets[i]});
    return divide(blank(Work::kProject, p.input.norm, p.residual.data), demands, p.input.n_tokens,
                  resources);
}

std::optional<Pass> partition(const GatedProjection& p, const Resources& resources) {
    return divide(blank(Work::kGated, p.input.norm),
                  {{p.matrices[0], p.matrices[1], 2 * p.matrices[0].n_out}}, p.input.n_tokens,
                  resources);
}

std::optional<Pass> partition(const ExpertsUp& m, const Resources& resources) {
    Pass pass = blank(Work::kGated, m.input.norm);
    pass.n_experts = m.n_experts, pass.n_used = m.n_used;
    std::vector<Demand> demands{{m.gate[0], m.up[0], 0, 0, m.n_used}};
    if (m.has_shared())
        demands.push_back({m.gate[1], m.up[1], 2 * m.gate[1].n_out, m.n_used * m.gate[0].n_out});
    return divide(pass, demands, m.input.n_tokens, resources);
}

std::optional<Pass> partition(const ExpertsDown& m, const Resources& resources) {
    Pass pass = blank(Work::kExpertsDown, nullptr, m.residual.data);
    pass.n_experts = m.n_experts, pass.n_used = m.n_used, pass.n_slots = m.n_slots();
    return divide(pass, {{m.down[0], m.down[m.has_shared()], 0}}, m.input.n_tokens, resources);
}

}  // namespace qn::cuda::program
