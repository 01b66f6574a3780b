// The emulator's twin of csrc/ops/cuda/hopper.cuh. Copies land as early as they could, and products
// run as late, which exposes a tile that is handed back too soon.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "ops/cuda/barrier.cuh"
#include "ops/cuda/swizzle.cuh"

namespace emulator {

inline char* swizzled(uint64_t address) {
    return static_cast<char*>(dynamic_shared()) + (address ^ (address >> 3 & 0x70));
}

// Elements (row, column) and (row, column + 1) of a described tile; or with `down`, (row + 1,
// column).
inline uint32_t described_pair(uint64_t descriptor, int row, int column, bool down = false) {
    const auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
    const char* first = nullptr;
    uint16_t pair[2];
    for (int i = 0; i < 2; ++i, ++(down ? row : column)) {
        first = swizzled(field(0) + column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 +
                         column % 64 * 2);
        std::memcpy(&pair[i], first, 2);
    }
    return pair[0] | uint32_t(pair[1]) << 16;
}

// This thread's groups of products; the last is still open.
inline auto& product_groups() {
    static std::deque<std::vector<std::function<void()>>> groups[1024];
    if (groups[threadIdx.x].empty()) groups[threadIdx.x].emplace_back();
    return groups[threadIdx.x];
}

}  // namespace emulator

namespace qn::cuda {

template <int kCount>
void claim_registers() {}
template <int kCount>
void yield_registers() {}

struct TileMap {
    const void* data;
    int64_t n_rows, row_bytes;
    int panel_rows;
};

inline TileMap map_tiles(const void* data, int64_t n_rows, int64_t row_bytes, int panel_rows) {
    return {data, n_rows, row_bytes, panel_rows};
}

inline void copy_panel(void* panel, const TileMap& map, int row, int column, Barrier& barrier) {
    if (shared_address(panel) % 1024) emulator::fail("misaligned panel");
    for (int i = 0; i < 8 * map.panel_rows; ++i) {
        const char* from = static_cast<const char*>(map.data) + (row + i / 8) * map.row_bytes +
                           2 * column + i % 8 * 16;
        at<uint4>(emulator::swizzled(shared_address(panel) + 16 * i)) =
            row + i / 8 < map.n_rows ? at<uint4>(from) : uint4{};
    }
    barrier.land(128 * map.panel_rows);
}

inline void sync_cluster() { emulator::cluster_barrier(); }

inline void send_to_block(int rank, float* to, float x, Barrier& barrier) {
    char* const base = static_cast<char*>(emulator::shared_of_block(rank));
    at<float>(base + shared_address(to)) = x;
    at<Barrier>(base + shared_address(&barrier)).land(sizeof(x));
}

inline void publish_to_tensor_cores() {}
inline void wgmma_begin() {}
inline void wgmma_commit() { emulator::product_groups().emplace_back(); }

template <int kPending, int kTiles>
void wgmma_wait(float (&)[kTiles][4]) {
    for (auto& groups = emulator::product_groups(); groups.size() > kPending + 1;
         groups.pop_front()) {
        for (const auto& product : groups.front()) product();
    }
}

template <int kTiles>
void wgmma(float (&d)[kTiles][4], uint64_t a, uint64_t b, bool add) {
    emulator::product_groups().back().push_back([&d, a, b, add] {
        using emulator::described_pair;
        const int g = lane_index() / 4, k = lane_index() % 4 * 2, row = warp_index() % 4 * 16 + g;
        uint32_t left[4];
        for (int i = 0; i < 4; ++i) left[i] = described_pair(a, row + i % 2 * 8, k + i / 2 * 8);
        for (int i = 0; i < kTiles; ++i) {
            if (!add) std::fill_n(d[i], 4, 0.f);
            mma_f16(d[i], left, described_pair(b, 8 * i + g, k),
                    described_pair(b, 8 * i + g, k + 8));
        }
    });
}

template <int kColumns>
void wgmma_across(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
    emulator::product_groups().back().push_back([d, &a, b] {
        using emulator::described_pair;
        const int g = lane_index() / 4, k = lane_index() % 4 * 2;
        for (int i = 0; i < kColumns / 8; ++i) {
            mma_f16(d[i], a, described_pair(b, 8 * i + g, k), described_pair(b, 8 * i + g, k + 8));
        }
    });
}

inline void wgmma_128(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
    emulator::product_groups().back().push_back([d, &a, b] {
        using emulator::described_pair;
        const int g = lane_index() / 4, k = lane_index() % 4 * 2;
        for (int i = 0; i < 16; ++i) {
            mma_f16(d[i], a, described_pair(b, k, 8 * i + g, true),
                    described_pair(b, k + 8, 8 * i + g, true));
        }
    });
}

}  // namespace qn::cuda
