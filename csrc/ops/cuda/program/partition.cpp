#include "ops/cuda/program/partition.h"

#include <algorithm>

namespace qn::cuda::program {
namespace {

// A longer product is bound by memory, and does as well in a kernel of its own.
constexpr int kMaxPasses = 3;
constexpr int kMaxResiduals = kFinishers * 32;  // in a block

// Rows that blocks of their own will take, and the bytes of a tile of them over all strips.
struct Demand {
    int n_rows, n_repeats, tile_bytes, offset;
    bool has_residual = false;
};

int units_per_tile(const Stage& stage) { return stage.kind == Work::kExpertsUp ? 2 : 1; }

int count_units(const Stage& stage, int share) {
    return stage.shares[share].block_rows / stage.strips[share].tile_rows * units_per_tile(stage);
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
            gemv::Staging::of(m)};
}

// A stage over these matrices, whose rows are as long as the first's.
bool begin(Stage& stage, Work::Kind kind, int n_slots, const std::vector<Matrix>& matrices) {
    stage.kind = kind, stage.n_slots = n_slots;
    stage.n_in = matrices[0].n_in, stage.n_chunks = matrices[0].n_chunks();
    stage.n_out = matrices[0].n_out;
    stage.n_groups = kMultipliers / stage.n_columns();
    stage.pitch = round_up(stage.n_columns(), 4) | 4;  // an odd number of 16-byte units
    std::transform(matrices.begin(), matrices.end(), stage.strips, strip_of);
    return stage.n_groups > 0 &&
           std::all_of(matrices.begin(), matrices.end(), [&](const Matrix& m) {
               return m.n_in == stage.n_in && is_aligned(m, kind != Work::kProject) &&
                      stage.n_columns() * kChunk * (m.quantized ? 2 : 4) <= kInputBytes;
           });
}

// Gives blocks as few bytes as will do for this pass over the rows. Returns whether they fit.
bool deal(Stage& stage, const std::vector<Demand>& demands, int pass, int n_passes) {
    stage.n_shares = int(demands.size());
    for (int i = 0; i < stage.n_shares; ++i) {
        const int tile = stage.strips[i].tile_rows, n_rows = demands[i].n_rows;
        const int each = round_up(ceil_div(n_rows, n_passes), tile);
        stage.shares[i] = {
            0, 0, tile, pass * each, std::min((pass + 1) * each, n_rows), demands[i].offset};
    }
    const auto bytes_with = [&](int i, int more_tiles) {
        return (stage.shares[i].block_rows / stage.strips[i].tile_rows + more_tiles) *
               demands[i].tile_bytes;
    };
    while (true) {
        int n_blocks = 0, lightest = -1;
        for (int i = 0; i < stage.n_shares; ++i) {
            Share& share = stage.shares[i];
            const int n_units = count_units(stage, i);
            if (bytes_with(i, 0) > kWeightBytes ||
                (demands[i].has_residual && share.block_rows > kMaxResiduals) ||
                n_units * stage.n_slots > kMaxStagePieces ||
                n_units * stage.strips[i].tile_rows * stage.pitch > kTerms)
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
        stage.shares[lightest].block_rows += stage.strips[lightest].tile_rows;
    }
}

std::vector<Stage> in_passes(const Stage& whole, const std::vector<Demand>& demands) {
    for (int n_passes = 1; n_passes <= kMaxPasses; ++n_passes) {
        std::vector<Stage> stages(n_passes, whole);
        int pass = 0;
        while (pass < n_passes && deal(stages[pass], demands, pass, n_passes)) ++pass;
        if (pass == n_passes) return stages;
    }
    return {};
}

}  // namespace

std::vector<Stage> partition(const Projection& p) {
    Stage stage{};
    if (!begin(stage, Work::kProject, 1, {p.matrices, p.matrices + p.n_matrices})) return {};
    std::vector<Demand> demands;
    for (int i = 0; i < p.n_matrices; ++i) {
        demands.push_back({p.matrices[i].n_out, 1, stage.strips[i].staging.tile_bytes(),
                           p.offsets[i], p.residual.data != nullptr});
    }
    return in_passes(stage, demands);
}

std::vector<Stage> partition(const ExpertsUp& m) {
    Stage stage{};
    const int last = m.has_shared();
    if (!begin(stage, Work::kExpertsUp, 1, {m.gate[0], m.gate[last], m.up[0], m.up[last]}))
        return {};
    std::vector<Demand> demands;
    for (int kind = 0; kind <= last; ++kind) {
        if (m.gate[kind].type != m.up[kind].type) return {};
        const bool is_shared = kind == Mixture::kShared;
        demands.push_back({m.gate[kind].n_out, is_shared ? 1 : m.n_used,
                           2 * stage.strips[kind].staging.tile_bytes(),
                           is_shared ? m.n_used * stage.n_out : 0});
    }
    return in_passes(stage, demands);
}

std::vector<Stage> partition(const ExpertsDown& m) {
    Stage stage{};
    const Matrix &routed = m.down[Mixture::kRouted], &last = m.down[m.has_shared()];
    if (!begin(stage, Work::kExpertsDown, m.n_slots(), {routed, last}) ||
        routed.quantized != last.quantized)
        return {};
    const int tile_bytes = (stage.n_slots - 1) * stage.strips[0].staging.tile_bytes() +
                           stage.strips[1].staging.tile_bytes();
    return in_passes(stage, {{routed.n_out, 1, tile_bytes, 0, m.residual.data != nullptr}});
}

int count_pieces(const Stage& stage) {
    int most = 0;
    for (int i = 0; i < stage.n_shares; ++i) most = std::max(most, count_units(stage, i));
    return most * stage.n_slots;
}

}  // namespace qn::cuda::program
