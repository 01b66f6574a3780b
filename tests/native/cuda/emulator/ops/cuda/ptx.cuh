// The emulator's twin of csrc/ops/cuda/ptx.cuh, which it hides by coming first on the include path.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace emulator {

// Operand formats: how many elements a word holds, and the value of each.
struct F16 {
    static constexpr int kPerWord = 2;
    static float get(uint32_t w, int i) { return float(bits<_Float16>(uint16_t(w >> 16 * i))); }
};
struct Bf16 {
    static constexpr int kPerWord = 2;
    static float get(uint32_t w, int i) { return bits<float>(w >> 16 * i << 16); }
};
struct Tf32 {
    static constexpr int kPerWord = 1;
    static float get(uint32_t w, int) { return bits<float>(w & 0xffffe000u); }
};
struct S8 {
    static constexpr int kPerWord = 4;
    static int get(uint32_t w, int i) { return int8_t(w >> 8 * i); }
};

struct U8 {
    static constexpr int kPerWord = 4;
    static int get(uint32_t w, int i) { return uint8_t(w >> 8 * i); }
};

template <class Format, class Sum, class Right = Format>
struct Mma {
    Sum* d;
    uint32_t a[4], b[2];

    static void run(Mma* const* lanes) {
        constexpr int kPerWord = Format::kPerWord, kDepth = 8 * kPerWord;
        Sum a[kDepth][16], b[8][kDepth], d[8][16] = {};
        for (int lane = 0; lane < 32; ++lane) {
            for (int half = 0; half < 2; ++half) {
                for (int i = 0; i < kPerWord; ++i) {
                    const int g = lane / 4, k = (lane % 4 + 4 * half) * kPerWord + i;
                    a[k][g] = Format::get(lanes[lane]->a[2 * half], i);
                    a[k][g + 8] = Format::get(lanes[lane]->a[2 * half + 1], i);
                    b[g][k] = Right::get(lanes[lane]->b[half], i);
                }
            }
        }
        for (int n = 0; n < 8; ++n) {
            for (int k = 0; k < kDepth; ++k) {
                for (int m = 0; m < 16; ++m) d[n][m] += a[k][m] * b[n][k];
            }
        }
        for (int lane = 0; lane < 32; ++lane) {
            for (int i = 0; i < 4; ++i) {
                lanes[lane]->d[i] += d[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
            }
        }
    }
};

template <bool kTranspose>
struct LoadMatrices {
    uint32_t* r;
    const void* row;

    static void run(LoadMatrices* const* lanes) {
        for (int i = 0; i < 4; ++i) {
            uint16_t m[8][8];
            for (int j = 0; j < 8; ++j) {
                if (uintptr_t(lanes[8 * i + j]->row) % 16) fail("misaligned ldmatrix");
                std::memcpy(m[j], lanes[8 * i + j]->row, 16);
            }
            for (int lane = 0; lane < 32; ++lane) {
                const int g = lane / 4, c = lane % 4 * 2;
                lanes[lane]->r[i] = kTranspose ? m[c][g] | uint32_t(m[c + 1][g]) << 16
                                               : m[g][c] | uint32_t(m[g][c + 1]) << 16;
            }
        }
    }
};

}  // namespace emulator

namespace qn::cuda {

inline void wait_for_inputs() { emulator::note_wait_for_inputs(); }
inline void start_next_grid() {}

template <class T>
T* dynamic_shared() {
    return static_cast<T*>(emulator::dynamic_shared());
}

inline uint32_t shared_address(const void* p) {
    return uint32_t(static_cast<const char*>(p) - dynamic_shared<char>());
}

inline uint4 load_once(const void* p) { return *static_cast<const uint4*>(p); }
template <class T>
T load_relaxed(const T* p) {
    return *p;
}

inline uint64_t n_relaxed_stores = 0;
inline void store_relaxed(float* p, float x) { *p = x, ++n_relaxed_stores; }
inline void increment_relaxed(float* p) { ++*reinterpret_cast<uint32_t*>(p), ++n_relaxed_stores; }

inline void yield() {
    emulator::wait_until([seen = n_relaxed_stores] { return n_relaxed_stores != seen; });
}

inline uint64_t clock_ns() { return 0; }
inline void spin(int) {}

inline void prefetch_l2(const void*) {}

template <int kBytes = 16>
void cp_async(void* shared, const void* global, bool valid = true) {
    emulator::start_copy(shared, valid ? global : nullptr, kBytes);
}

inline void cp_async_if(void* shared, const void* global, bool wanted) {
    if (wanted) cp_async(shared, global);
}
inline constexpr auto cp_async_weights = cp_async_if;

inline void cp_async_commit() { emulator::commit_copies(); }

template <int kPending = 0>
void cp_async_wait() {
    emulator::finish_copies(kPending);
}

inline void sync_group(int id, int n_threads) { emulator::barrier(id, n_threads); }

inline void arrive_at_group(int id, int n_threads) { emulator::arrive(id, n_threads); }

inline void ldmatrix(uint32_t (&r)[4], const void* row) {
    emulator::collective(emulator::LoadMatrices<false>{r, row});
}

inline void ldmatrix_trans(uint32_t (&r)[4], const void* row) {
    emulator::collective(emulator::LoadMatrices<true>{r, row});
}

inline uint32_t movmatrix(uint32_t x) {
    const int g = emulator::lane() / 4, source = emulator::lane() % 4 * 8 + g / 2;
    const uint32_t low = __shfl_sync(~0u, x, source), high = __shfl_sync(~0u, x, source + 4);
    return __byte_perm(low, high, g % 2 ? 0x7632 : 0x5410);
}

#define QN_MMA(name, Format, Sum)                                                    \
    inline void name(Sum(&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
        using Lane = emulator::Mma<emulator::Format, Sum>;                           \
        emulator::collective(Lane{d, {a[0], a[1], a[2], a[3]}, {b0, b1}});           \
    }
QN_MMA(mma_f16, F16, float)
QN_MMA(mma_bf16, Bf16, float)
QN_MMA(mma_tf32, Tf32, float)
QN_MMA(mma_s8, S8, int)
#undef QN_MMA

inline void mma_f16(uint32_t (&d)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    float sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = emulator::F16::get(d[i / 2], i % 2);
    mma_f16(sums, a, b0, b1);
    for (int r = 0; r < 2; ++r)
        d[r] = emulator::bits<uint32_t>(__floats2half2_rn(sums[2 * r], sums[2 * r + 1]));
}

inline void mma_u8_s8(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    using Lane = emulator::Mma<emulator::U8, int, emulator::S8>;
    emulator::collective(Lane{d, {a[0], a[1], a[2], a[3]}, {b0, b1}});
}

inline void mma_s8_k16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    mma_s8(d, {a0, a1, 0, 0}, b, 0);
}

inline uint32_t blend(uint32_t mask, uint32_t a, uint32_t b) { return (a & mask) | (b & ~mask); }
inline int opaque(int x) { return x; }

inline uint32_t pack_f16(float low, float high) {
    const auto clamp = [](float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; };
    return emulator::bits<uint32_t>(__floats2half2_rn(clamp(low), clamp(high)));
}

inline uint32_t pack_bf16(float low, float high) {
    const auto round = [](uint32_t x) {
        return x << 1 > 0xff000000u ? 0x7fff : (x + 0x7fff + (x >> 16 & 1)) >> 16;
    };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

}  // namespace qn::cuda
