// Plans the matrix form's products, and launches their kernels in order.
#include "ops/cuda/products/matrix/gemm.h"

#include <algorithm>

#include "ops/cuda/products/matrix/experts.h"
#include "ops/cuda/products/parts.h"

namespace qn::cuda::gemm {
namespace {

constexpr int kMaxParts = 8;
constexpr int kBlockChunks = 8;  // enough to keep a pipeline full

bool is_hopper() { return current_gpu().has_wgmma; }
int wide_tile() { return is_hopper() ? kHopperWideTile : kWideTile; }

bool is_persistent(const Mixture& m) { return is_hopper() && suits_experts_hopper(m); }

void run(Job& job, dim3 blocks, void* stream) {
    for (const Matrix& m : job.matrices) {
        if (m.quantized)
            job.row_room = std::max(job.row_room, n_buffers(job.tile_tokens, m.pitch) * m.pitch);
    }
    const Grid grid{blocks, 2 * kBlockRows, size_t(job.shared_bytes())};
    is_hopper() ? launch_hopper(job, grid, stream) : launch_ampere(job, grid, stream);
}

bool suits_long_kernel(const Projection& p) {
    const int n_tokens = p.input.n_tokens;
    const Matrix& first = p.matrices[0];
    // It sums in halves, which a router's few rows need not.
    const bool is_staged = first.quantized || (has_halves(first) && p.width() > kRouterRows);
    if (!is_hopper()) return is_staged && n_tokens > kWideTile;
    // Hopper's also stages floats, which makes it the faster for a router at any length. With half
    // a tile of tokens it starts sooner than the general kernel, but streams more slowly.
    constexpr int64_t kFewWeights = 28 << 20;
    return !first.quantized || n_tokens > kLongTile / 2 ||
           int64_t(first.n_in) * p.width() <= kFewWeights;
}

// Without wgmma the long kernel has no room for float32 weights. All kernels round them to halves,
// so that may as well be done first, into a workspace of moderate size.
Projection with_halves(const Projection& p, Carver& carver) {
    constexpr int64_t kMostWeights = 192 << 20;
    if (suits_long_kernel(p) || int64_t(p.matrices[0].n_in) * p.width() > kMostWeights) return p;
    Projection rounded = p;
    Carver trial = carver;
    for (int i = 0; i < p.n_matrices; ++i) {
        Matrix& m = rounded.matrices[i];
        // Kernels read up to a chunk past the last row.
        if (m.type == GGML_TYPE_F32)
            m = {GGML_TYPE_F16, m.n_in, m.n_out,
                 trial.take<uint16_t>(size_t(m.n_in) * m.n_out + kChunk)};
    }
    if (!suits_long_kernel(rounded)) return p;
    carver = trial;
    return rounded;
}

// The split that ends soonest. Time is counted in chunks: a block takes one to start, and its part
// takes one for every 32 tokens to go through memory.
int best_parts(int n_blocks, int n_places, int n_chunks, int tile_tokens) {
    const auto time = [&](int n_parts) {
        const int n_waves = ceil_div(n_blocks * n_parts, n_places);
        return n_waves *
               (ceil_div(n_chunks, n_parts) + 1 + (n_parts > 1) * ceil_div(tile_tokens, 32));
    };
    int best = std::clamp(n_places / n_blocks, 1, kMaxParts);
    for (int n_parts = best + 1; n_parts <= std::min(n_chunks, kMaxParts); ++n_parts) {
        if (time(n_parts) < time(best)) best = n_parts;
    }
    return best;
}

Job experts_job(decltype(Job::role) role, const Mixture& m, const Dispatch& d) {
    Job job{};
    job.role = role, job.tile_tokens = d.tile_tokens, job.n_passes = 1, job.books = m.input.books;
    job.mixture = m, job.dispatch = d;
    return job;
}

}  // namespace

size_t long_shared_bytes(const Projection& p, int block_rows) {
    int pitch = 0;
    for (const Matrix& m : p.matrices)
        pitch = std::max(pitch, m.quantized ? m.pitch : has_halves(m) * kStagedHalfBytes);
    // Decoding may read a word past the last row.
    return kLongInputBytes + p.input.books.bytes + block_rows * pitch + 16;
}

Partition::Partition(const Projection& p, Carver& carver) {
    const Gpu& gpu = current_gpu();
    const int n_tokens = p.input.n_tokens, n_chunks = p.matrices[0].n_chunks();
    const bool is_wide = n_tokens > kNarrowTile;
    is_long = suits_long_kernel(p);
    tile_tokens = is_long ? kLongTile : is_wide ? wide_tile() : kNarrowTile;
    block_rows = kBlockRows;
    if (is_long && !is_hopper()) {
        block_rows = 8 * kLongWarpRows;
        while (long_shared_bytes(p, block_rows) > gpu.shared_bytes) block_rows -= kLongWarpRows;
    }
    for (int i = 0; i < p.n_matrices; ++i)
        row_blocks.add(i, ceil_div(p.matrices[i].n_out, block_rows));
    const int n_blocks = row_blocks.size() * ceil_div(n_tokens, tile_tokens);

    const int n_places = gpu.n_sms * (is_long ? 1 : resident_blocks(tile_tokens));
    part_chunks = ceil_div(
        n_chunks, best_parts(n_blocks, n_places, n_chunks, std::min(n_tokens, tile_tokens)));
    n_parts = ceil_div(n_chunks, part_chunks);
    part_stride = round_up(p.width(), 8);

    inputs = carver.take<uint16_t>(size_t(n_tokens) * n_chunks * kChunk);
    scales = carver.take<float>(n_tokens);
    parts = carver.take<float>(n_parts > 1 ? size_t(n_parts) * n_tokens * part_stride : 0);
}

size_t workspace_bytes(const Projection& p) {
    Carver carver(nullptr);
    const Partition partition(with_halves(p, carver), carver);
    return carver.used();
}

void project(const Projection& given, void* workspace, void* stream) {
    Carver carver(workspace);
    const Projection p = with_halves(given, carver);
    const Partition s(p, carver);
    for (int i = 0; i < p.n_matrices; ++i) {
        if (p.matrices[i].type != given.matrices[i].type)
            round_to_halves(given.matrices[i], const_cast<uint8_t*>(p.matrices[i].data), stream);
    }
    convert({p.input, p.matrices[0].n_in, s.inputs, s.scales}, stream);
    Job job{};
    job.role = Job::kProject, job.tile_tokens = s.tile_tokens, job.n_passes = 1;
    job.books = p.input.books, job.projection = p, job.partition = s;
    std::copy_n(p.matrices, p.n_matrices, job.matrices);
    const int n_tiles = ceil_div(p.input.n_tokens, s.tile_tokens);
    const dim3 blocks(s.row_blocks.size(), n_tiles, s.n_parts);
    if (s.is_long) {
        (is_hopper() ? launch_long_hopper : launch_long)(p, s, stream);
    } else {
        run(job, blocks, stream);
    }
    if (s.n_parts == 1) return;
    const Parts parts{
        {s.parts, s.part_stride}, s.n_parts, int64_t(p.input.n_tokens) * s.part_stride, {}};
    add_parts({parts, p.input.n_tokens, p.width(), p.residual, p.y}, stream);
}

Dispatch::Dispatch(const Mixture& m, void* workspace) {
    const int n_tokens = m.input.n_tokens, n_routed = n_tokens * m.n_used;
    const size_t n_pairs = size_t(n_tokens) * m.n_slots();
    // Experts differ in popularity, so tiles leave room above the average.
    const bool is_narrow = 3 * n_routed <= 2 * kNarrowTile * m.n_experts;
    tile_tokens = is_narrow ? kNarrowTile : is_persistent(m) ? kWideTile : wide_tile();
    n_shared_tiles = m.has_shared() ? ceil_div(n_tokens, tile_tokens) : 0;
    const int n_busy = std::min(m.n_experts, n_routed);
    max_tiles = n_shared_tiles + n_busy + (n_routed - n_busy) / tile_tokens;
    hidden_stride = std::max(m.down[0].n_chunks(), m.down[1].n_chunks()) * kChunk;
    output_stride = m.down[0].n_out;

    Carver carver(workspace);
    weights = carver.take<float>(n_pairs);
    counts = carver.take<int>(m.n_experts + 1);
    members = carver.take<int>(size_t(m.n_experts) * n_tokens);
    tiles = carver.take<Tile>(max_tiles);
    hidden = carver.take<uint16_t>(n_pairs * hidden_stride);
    input_scale = carver.take<float>(1);
    peaks = carver.take<unsigned>(n_pairs);
    // The first phase is over before the first output is written.
    Carver second = carver;
    inputs = carver.take<uint16_t>(size_t(n_tokens) * m.gate[0].n_chunks() * kChunk);
    set_aside = carver.take<float>(n_pairs * hidden_stride);
    outputs = second.take<uint16_t>(n_pairs * output_stride);
    bytes = std::max(carver.used(), second.used());
}

void experts_up(const Mixture& m, const Dispatch& d, void* stream) {
    convert({m.input, m.gate[0].n_in, d.inputs, d.input_scale, true, d.counts, m.n_experts + 1},
            stream);
    dispatch(m, d, stream);
    if (is_persistent(m)) return run_experts_hopper(m, d, true, stream);
    Job job = experts_job(Job::kExpertsUp, m, d);
    for (int kind = 0; kind < 2; ++kind) {
        job.matrices[2 * kind] = m.gate[kind], job.matrices[2 * kind + 1] = m.up[kind];
    }
    run(job, dim3(2 * d.hidden_stride / kBlockRows, d.max_tiles), stream);
}

void experts_down(const Mixture& m, const Dispatch& d, void* stream) {
    shrink_hidden(m, d, stream);
    if (is_persistent(m)) {
        run_experts_hopper(m, d, false, stream);
        return combine(m, d, stream);
    }
    Job job = experts_job(Job::kExpertsDown, m, d);
    std::copy_n(m.down, 2, job.matrices);
    // Only a block's first pass may overhang the last row.
    job.n_passes = ceil_div(kBlockChunks, m.down[0].n_chunks());
    while (job.n_passes > 1 && d.output_stride % (job.n_passes * kBlockRows)) --job.n_passes;
    run(job, dim3(ceil_div(d.output_stride, job.n_passes * kBlockRows), d.max_tiles), stream);
    combine(m, d, stream);
}

}  // namespace qn::cuda::gemm
