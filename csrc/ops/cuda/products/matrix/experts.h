// The experts' products on Hopper, by blocks that stay on their multiprocessors.
//
// A pass multiplies one tile of tokens by 256 rows: 128 of gate and the same of up, or 256 of down.
// An item is a few passes of one tile, and blocks take the items in turn, the shared expert's
// first.
#pragma once

#include "ops/cuda/products/matrix/gemm.h"

namespace qn::cuda::gemm {

struct ExpertJob {
    static constexpr int kWarps = 16, kPassRows = 16 * kWarps;
    static constexpr int kMaxItems = 128;  // of a block
    static constexpr int kMaxSlots = 4;    // for inputs, each with a warp that fills it
    static constexpr int kHeaderBytes = 3 * 1024;

    // Of a warp's weights.
    static constexpr int n_buffers(int pitch) { return pitch <= 176 ? 3 : 2; }
    // The inputs of each token that a slot holds.
    static constexpr int slot_depth(int tile_tokens) {
        return tile_tokens == kNarrowTile ? kChunk : kChunk / 2;
    }

    // The routed experts, or the shared one.
    struct Kind {
        Matrix upper, lower;  // of a lane's two rows
        int n_chunks, tile_items;
        int item_passes, item_shift;  // item_passes = 1 << item_shift

        constexpr int item_of(int pass) const { return pass >> item_shift; }
    };

    bool is_up;
    Kind kinds[2];
    int n_slots, warp_room;
    int books;  // in shared memory
    Mixture mixture;
    Dispatch dispatch;
};

// The kernel takes quantised weights, with gate and up in one format.
bool suits_experts_hopper(const Mixture& m);
void run_experts_hopper(const Mixture& m, const Dispatch& d, bool is_up, void* stream);

void launch_narrow_experts(const ExpertJob& job, const Grid& grid, void* stream);
void launch_wide_experts(const ExpertJob& job, const Grid& grid, void* stream);

}  // namespace qn::cuda::gemm
