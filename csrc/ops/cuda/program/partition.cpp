#include "ops/cuda/program/partition.h"

#include <algorithm>

namespace qn::cuda::program {
namespace {

// A longer product is bound by memory, and does as well in a kernel of its own.
constexpr int kMaxTurns = 3;
constexpr int kMaxResiduals = kFinishers * 32;  // in a block

// Rows that blocks of their own will take, and the bytes of a tile of them over all strips.
struct Demand {
    int n_rows, n_repeats, tile_bytes, offset;
    bool has_residual = false;
};

int units_per_tile(const Pass& pass) { return pass.kind == Work::kExpertsUp ? 2 : 1; }

int count_units(const Pass& pass, int share) {
    return pass.shares[share].block_rows / pass.strips[share].tile_rows * units_per_tile(pass);
}

bool is_aligned(const Matrix& m, bool has_experts) {
    return (uintptr_t(m.data) | (has_experts ? m.expert_bytes : 0)) % 16 == 0;
}

Strip strip_of(const Matrix& m) {
    return {m.data,
            m.expert_bytes,
            m.type,
            m.row_bytes,
            m.chunk_bytes,
            gemv::tile_rows(m),
            gemv::Tiling::of(m)};
}

// A pass over these matrices, whose rows are as long as the first's.
bool begin(Pass& pass, Work::Kind kind, int n_slots, const std::vector<Matrix>& matrices) {
    pass.kind = kind, pass.n_slots = n_slots;
    pass.n_in = matrices[0].n_in, pass.n_chunks = matrices[0].n_chunks();
    pass.n_out = matrices[0].n_out;
    pass.n_groups = kMultipliers / pass.n_columns();
    pass.pitch = round_up(pass.n_columns(), 4) | 4;  // an odd number of 16-byte units
    std::transform(matrices.begin(), matrices.end(), pass.strips, strip_of);
    return pass.n_groups > 0 && std::all_of(matrices.begin(), matrices.end(), [&](const Matrix& m) {
               return m.n_in == pass.n_in && is_aligned(m, kind != Work::kProject) &&
                      pass.n_columns() * kChunk * (m.quantized ? 2 : 4) <= kInputBytes;
           });
}

// Gives blocks as few bytes as will do for this turn over the rows. Returns whether they fit.
bool deal(Pass& pass, const std::vector<Demand>& demands, int turn, int n_turns) {
    pass.n_shares = int(demands.size());
    for (int i = 0; i < pass.n_shares; ++i) {
        const int tile = pass.strips[i].tile_rows, n_rows = demands[i].n_rows;
        const int each = round_up(ceil_div(n_rows, n_turns), tile);
        pass.shares[i] = {
            0, 0, tile, turn * each, std::min((turn + 1) * each, n_rows), demands[i].offset};
    }
    const auto bytes_with = [&](int i, int more_tiles) {
        return (pass.shares[i].block_rows / pass.strips[i].tile_rows + more_tiles) *
               demands[i].tile_bytes;
    };
    while (true) {
        int n_blocks = 0, lightest = -1;
        for (int i = 0; i < pass.n_shares; ++i) {
            Share& share = pass.shares[i];
            const int n_units = count_units(pass, i);
            if (bytes_with(i, 0) > kWeightBytes ||
                (demands[i].has_residual && share.block_rows > kMaxResiduals) ||
                n_units * pass.n_slots > kMaxPassPieces ||
                n_units * pass.strips[i].tile_rows * pass.pitch > kTerms)
                return false;
            share.first_block = n_blocks;
            share.slot_blocks =
                std::max(ceil_div(share.end_row - share.first_row, share.block_rows), 1);
            n_blocks += share.slot_blocks * demands[i].n_repeats;
            if (share.slot_blocks > 1 &&
                (lightest < 0 || bytes_with(i, 1) < bytes_with(lightest, 1)))
                lightest = i;
        }
        if (n_blocks <= current_gpu().n_sms) return true;
        if (lightest < 0) return false;
        pass.shares[lightest].block_rows += pass.strips[lightest].tile_rows;
    }
}

std::vector<Pass> in_turns(const Pass& whole, const std::vector<Demand>& demands) {
    for (int n_turns = 1; n_turns <= kMaxTurns; ++n_turns) {
        std::vector<Pass> passes(n_turns, whole);
        int turn = 0;
        while (turn < n_turns && deal(passes[turn], demands, turn, n_turns)) ++turn;
        if (turn == n_turns) return passes;
    }
    return {};
}

}  // namespace

std::vector<Pass> partition(const Projection& p) {
    Pass pass{};
    if (!begin(pass, Work::kProject, 1, {p.matrices, p.matrices + p.n_matrices})) return {};
    std::vector<Demand> demands;
    for (int i = 0; i < p.n_matrices; ++i) {
        demands.push_back({p.matrices[i].n_out, 1, pass.strips[i].tiling.tile_bytes(), p.offsets[i],
                           p.residual.data != nullptr});
    }
    return in_turns(pass, demands);
}

std::vector<Pass> partition(const ExpertsUp& m) {
    Pass pass{};
    const int last = m.has_shared();
    if (!begin(pass, Work::kExpertsUp, 1, {m.gate[0], m.gate[last], m.up[0], m.up[last]}))
        return {};
    std::vector<Demand> demands;
    for (int kind = 0; kind <= last; ++kind) {
        if (m.gate[kind].type != m.up[kind].type) return {};
        const bool is_shared = kind == Mixture::kShared;
        demands.push_back({m.gate[kind].n_out, is_shared ? 1 : m.n_used,
                           2 * pass.strips[kind].tiling.tile_bytes(),
                           is_shared ? m.n_used * pass.n_out : 0});
    }
    return in_turns(pass, demands);
}

std::vector<Pass> partition(const ExpertsDown& m) {
    Pass pass{};
    const Matrix &routed = m.down[Mixture::kRouted], &last = m.down[m.has_shared()];
    if (!begin(pass, Work::kExpertsDown, m.n_slots(), {routed, last}) ||
        routed.quantized != last.quantized)
        return {};
    const int tile_bytes = (pass.n_slots - 1) * pass.strips[0].tiling.tile_bytes() +
                           pass.strips[1].tiling.tile_bytes();
    return in_turns(pass, {{routed.n_out, 1, tile_bytes, 0, m.residual.data != nullptr}});
}

int count_pieces(const Pass& pass) {
    int most = 0;
    for (int i = 0; i < pass.n_shares; ++i) most = std::max(most, count_units(pass, i));
    return most * pass.n_slots;
}

}  // namespace qn::cuda::program
