#include "ops/cuda/program/partition.h"

#include <algorithm>

namespace qn::cuda::program {
namespace {

// Rows that blocks of their own will take, from two matrices or from one that is named twice.
struct Demand {
    Matrix first, second;
    int offset = 0, n_repeats = 1;
};

// Pieces start on a 16-byte unit if they start on a multiple of this many rows.
int granule(const Matrix& m) { return m.quantized ? gemv::kTileRows / 2 : gemv::kFloatTileRows; }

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

Sweep sweep_of(const Work& work, const Demand& demand, const Resources& resources) {
    const Matrix &first = demand.first, &second = demand.second;
    const int tile_rows = gemv::tile_rows(first), n_columns = work.n_columns();
    const int widest =
        std::min(resources.n_multipliers, kInputBytes / (kChunk * (first.quantized ? 2 : 4)));
    const int tile_chunk_bytes = tile_rows * std::max(first.chunk_bytes, second.chunk_bytes);
    const int longest = std::clamp(resources.piece_bytes / tile_chunk_bytes, 1, widest);
    int slice = even_part(n_columns, widest), segment = even_part(slice, longest);
    if (work.n_slots > 1) {
        for (segment = longest; work.n_chunks % segment != 0;) --segment;
        slice = segment * even_part(n_columns / segment, widest / segment);
    }

    const bool is_gated = work.kind == Work::kGated;
    const int pitch = round_up(slice, 4) | 4;  // an odd number of 16-byte units
    int round_rows = kTerms / pitch / (is_gated ? 2 : 1) / tile_rows * tile_rows;
    // A finisher's thread holds one residual.
    if (work.residual.data) round_rows = std::min(round_rows, kFinishers * 32);
    return {int16_t(round_rows),
            int16_t(ceil_div(n_columns, slice)),
            int16_t(is_gated && first.type != second.type ? 2 : 1),
            int16_t(slice),
            int16_t(segment),
            int16_t(resources.n_multipliers / slice),
            int16_t(pitch)};
}

// Gives blocks as few bytes as will do. Returns whether there are enough blocks.
bool deal(Pass& pass, const std::vector<Demand>& demands) {
    const auto grown_bytes = [&](int i) {
        const Demand& d = demands[i];
        return int64_t(pass.shares[i].block_rows + granule(d.first)) *
               (d.first.row_bytes + d.second.row_bytes);
    };
    while (true) {
        int n_blocks = 0, lightest = -1;
        for (int i = 0; i < pass.n_shares; ++i) {
            Share& share = pass.shares[i];
            share.first_block = n_blocks;
            share.slot_blocks = ceil_div(share.n_rows, share.block_rows);
            n_blocks += share.slot_blocks * demands[i].n_repeats;
            if (share.slot_blocks > 1 && (lightest < 0 || grown_bytes(i) < grown_bytes(lightest)))
                lightest = i;
        }
        if (n_blocks <= current_gpu().n_sms) return true;
        if (lightest < 0) return false;
        pass.shares[lightest].block_rows += granule(demands[lightest].first);
    }
}

// `pass` has its kind, slots, experts and residual.
std::optional<Pass> divide(Pass pass, const std::vector<Demand>& demands,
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
        const Sweep sweep = sweep_of(pass, d, resources);
        pass.shares[i] = {0, 0, granule(d.first), d.first.n_out, d.offset, sweep};
        pass.strips[i] = strip_of(d.first, sweep, resources);
        if (pass.kind != Work::kProject)
            pass.strips[i + (pass.kind == Work::kGated ? 2 : 1)] =
                strip_of(d.second, sweep, resources);
    }
    if (!deal(pass, demands)) return {};
    return pass;
}

Pass blank(Work::Kind kind, const float* residual = nullptr) {
    Pass pass{};
    pass.kind = kind, pass.n_slots = 1, pass.residual.data = residual;
    return pass;
}

}  // namespace

std::optional<Pass> partition(const Projection& p, const Resources& resources) {
    std::vector<Demand> demands;
    for (int i = 0; i < p.n_matrices; ++i)
        demands.push_back({p.matrices[i], p.matrices[i], p.offsets[i]});
    return divide(blank(Work::kProject, p.residual.data), demands, resources);
}

std::optional<Pass> partition(const GatedProjection& p, const Resources& resources) {
    return divide(blank(Work::kGated), {{p.matrices[0], p.matrices[1]}}, resources);
}

std::optional<Pass> partition(const ExpertsUp& m, const Resources& resources) {
    Pass pass = blank(Work::kGated);
    pass.n_experts = m.n_experts, pass.n_used = m.n_used;
    std::vector<Demand> demands{{m.gate[0], m.up[0], 0, m.n_used}};
    if (m.has_shared()) demands.push_back({m.gate[1], m.up[1], m.n_used * m.gate[0].n_out});
    return divide(pass, demands, resources);
}

std::optional<Pass> partition(const ExpertsDown& m, const Resources& resources) {
    Pass pass = blank(Work::kExpertsDown, m.residual.data);
    pass.n_experts = m.n_experts, pass.n_used = m.n_used, pass.n_slots = m.n_slots();
    return divide(pass, {{m.down[0], m.down[m.has_shared()]}}, resources);
}

}  // namespace qn::cuda::program
