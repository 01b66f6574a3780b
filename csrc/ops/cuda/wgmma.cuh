// Hopper's warpgroup products, which exist only in code for sm_90a.
#pragma once

#include "ops/cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define QN_WGMMA

namespace qn::cuda::wgmma {

// Rows of 128 bytes, whose 16-byte units are swizzled by the row, from a 1024-byte boundary on.
// Adding n moves it on by 16 n bytes.
__device__ __forceinline__ uint64_t describe(const void* shared) {
    return (shared_address(shared) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Lets the tensor cores see what this thread has written to shared memory. A barrier must follow.
__device__ __forceinline__ void publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void finish() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving a register's other uses between begin() and finish().
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

#define QN_D8(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define QN_D16(i) QN_D8(i), QN_D8(i + 1)
#define QN_D32(i) QN_D16(i), QN_D16(i + 2)
#define QN_D64(i) QN_D32(i), QN_D32(i + 4)
#define QN_R16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define QN_R32 QN_R16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define QN_R64 QN_R32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define QN_R128                                                            \
    QN_R64                                                                 \
        ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
        ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define QN_ISSUE(n, operands, ...)                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" QN_R##n \
                 "}, " operands ", 1, 1, 1, 0;"                                     \
                 : __VA_ARGS__                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// d += a b over 16 halves, for kColumns rows of b. Each of the four warps holds a and d as it would
// for kColumns / 8 calls of mma_f16().
template <int kColumns>
__device__ __forceinline__ void multiply(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
    constexpr int kNow = kColumns >= 128 ? 128 : kColumns >= 64 ? 64 : kColumns >= 32 ? 32 : 16;
    if constexpr (kNow == 16) QN_ISSUE(16, "{%8,%9,%10,%11}, %12", QN_D16(0));
    if constexpr (kNow == 32) QN_ISSUE(32, "{%16,%17,%18,%19}, %20", QN_D32(0));
    if constexpr (kNow == 64) QN_ISSUE(64, "{%32,%33,%34,%35}, %36", QN_D64(0));
    if constexpr (kNow == 128) QN_ISSUE(128, "{%64,%65,%66,%67}, %68", QN_D64(0), QN_D64(8));
    if constexpr (kColumns > kNow) multiply<kColumns - kNow>(d + kNow / 8, a, b + 8 * kNow);
}

#undef QN_D8
#undef QN_D16
#undef QN_D32
#undef QN_D64
#undef QN_R16
#undef QN_R32
#undef QN_R64
#undef QN_R128
#undef QN_ISSUE

}  // namespace qn::cuda::wgmma
#endif
