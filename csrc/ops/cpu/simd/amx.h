// Intel's tile registers: eight of 16 rows by 64 bytes. GCC's intrinsics for them do not tell the
// compiler what memory they read.
#pragma once

#include "ops/cpu/simd.h"

namespace qn::cpu::avx512 {

inline constexpr int kTileRows = 16, kTileRowBytes = 64;

template <int kTile>
QN_INLINE void load_tile(const void* from, size_t stride) {
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile)
                     : "memory");
}

// For data that should not displace other data in the L1 cache.
template <int kTile>
QN_INLINE void stream_tile(const void* from, size_t stride) {
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile)
                     : "memory");
}

template <int kTile>
QN_INLINE void store_tile(void* to, size_t stride) {
    __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile)
                     : "memory");
}

// C += A B, for floats in C and pairs of bfloat16 in A and B.
template <int kC, int kA, int kB>
QN_INLINE void multiply_tiles() {
    __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
}

// Gives the thread whole tiles. ggml configures its threads only once, so that is restored.
class WholeTiles {
public:
    QN_INLINE WholeTiles() {
        __asm__ volatile("sttilecfg %0" : "=m"(before_));
        Configuration whole{1, {}, {}, {}};
        for (int i = 0; i < 8; ++i) {
            whole.row_bytes[i] = kTileRowBytes;
            whole.rows[i] = kTileRows;
        }
        configure(whole);
    }
    QN_INLINE ~WholeTiles() { configure(before_); }

private:
    struct alignas(64) Configuration {
        uint8_t palette;  // 0 releases the tiles
        uint8_t reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    };

    static QN_INLINE void configure(const Configuration& c) {
        __asm__ volatile("ldtilecfg %0" ::"m"(c));
    }

    Configuration before_;
};

}  // namespace qn::cpu::avx512
