// Plans the experts' products on Hopper.
#include "ops/cuda/products/matrix/experts.h"

#include <algorithm>

namespace qn::cuda::gemm {
namespace {

ExpertJob::Kind describe(const Mixture& m, int kind, bool is_up) {
    constexpr int kItemChunks = 8;  // enough to hide an item's start, and few enough to share out
    const Matrix& down = m.down[kind];
    const Matrix &upper = is_up ? m.gate[kind] : down, &lower = is_up ? m.up[kind] : down;
    const int n_rows = is_up ? 2 * down.n_chunks() * kChunk : down.n_out;
    const int n_passes = ceil_div(n_rows, ExpertJob::kPassRows);
    int shift = 0;
    while (upper.n_chunks() << shift < kItemChunks && n_passes % (2 << shift) == 0) ++shift;
    return {upper, lower, upper.n_chunks(), n_passes >> shift, 1 << shift, shift};
}

}  // namespace

bool suits_experts_hopper(const Mixture& m) {
    const auto suits = [&](int kind) {
        return m.gate[kind].quantized && m.down[kind].quantized &&
               m.gate[kind].type == m.up[kind].type;
    };
    return suits(Mixture::kRouted) && (!m.has_shared() || suits(Mixture::kShared));
}

void run_experts_hopper(const Mixture& m, const Dispatch& d, bool is_up, void* stream) {
    ExpertJob job{};
    job.is_up = is_up, job.mixture = m, job.dispatch = d;
    int max_items = 0;
    for (int kind = 0; kind <= int(m.has_shared()); ++kind) {
        const int pitch = (job.kinds[kind] = describe(m, kind, is_up)).upper.pitch;
        job.warp_room = std::max(job.warp_room, ExpertJob::n_buffers(pitch) * 16 * pitch);
        const int n_tiles =
            kind == Mixture::kShared ? d.n_shared_tiles : d.max_tiles - d.n_shared_tiles;
        max_items += n_tiles * job.kinds[kind].tile_items;
    }
    const Gpu& gpu = current_gpu();
    const int slot_bytes = 2 * d.tile_tokens * ExpertJob::slot_depth(d.tile_tokens);
    // Decoding may read a word past the last row.
    const int other_bytes =
        ExpertJob::kHeaderBytes + ExpertJob::kWarps * job.warp_room + 16 + m.input.books.bytes;
    job.n_slots =
        std::min((int(gpu.shared_bytes) - other_bytes) / slot_bytes, ExpertJob::kMaxSlots);
    job.books = other_bytes + job.n_slots * slot_bytes - m.input.books.bytes;
    const Grid grid{unsigned(round_up(ceil_div(max_items, ExpertJob::kMaxItems), gpu.n_sms)),
                    32 * (ExpertJob::kWarps + ExpertJob::kMaxSlots),
                    size_t(other_bytes + job.n_slots * slot_bytes)};
    (d.tile_tokens == kNarrowTile ? launch_narrow_experts : launch_wide_experts)(job, grid, stream);
}

}  // namespace qn::cuda::gemm
