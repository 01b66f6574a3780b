// Every PTX instruction that the kernels use, one function each. tests/native/cuda/emulator has a
// twin of this file, through which a host compiler builds the same kernels.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace qn::cuda {

// ---- Programmatic dependent launch ----
// A grid may start while those before it still run. Until wait_for_inputs() it may read only what
// no kernel of this step writes, and may write nothing. Every grid must call it. Never read a
// kernel's output through `const __restrict__` or __ldg: such loads may move above the wait.

__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next grid may start once every block has called this or ended.
__device__ __forceinline__ void start_next_grid() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Memory ----

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
    extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
    return reinterpret_cast<T*>(dynamic_shared_bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void* p) {
    return uint32_t(__cvta_generic_to_shared(p));
}

// Loads 16 bytes that are used once, past L1. It stays on its side of wait_for_inputs().
__device__ __forceinline__ uint4 load_once(const void* p) {
    uint4 r;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "l"(p));
    return r;
}

// Accesses that go to L2 each time, where other blocks see them. They order nothing.
__device__ __forceinline__ float4 load_relaxed(const float4* p) {
    float4 r;
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(r.x), "=f"(r.y), "=f"(r.z), "=f"(r.w)
                 : "l"(p));
    return r;
}

__device__ __forceinline__ float load_relaxed(const float* p) {
    float r;
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(r) : "l"(p));
    return r;
}

__device__ __forceinline__ void store_relaxed(float* p, float x) {
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(p), "f"(x));
}

// Of its bits.
__device__ __forceinline__ void increment_relaxed(float* p) {
    asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(p) : "memory");
}

// Belongs in a loop that waits for another block's store_relaxed(). Only the emulator needs it.
__device__ __forceinline__ void yield() {}

__device__ __forceinline__ uint64_t clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// For less time than a warp can sleep.
__device__ __forceinline__ void spin(int cycles) {
    for (const int64_t start = clock64(); clock64() - start < cycles;) {
    }
}

__device__ __forceinline__ void prefetch_l2(const void* p) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
}

// Starts a copy of 4, 8 or 16 aligned bytes to shared memory, or of zeros unless `valid`.
template <int kBytes = 16>
__device__ __forceinline__ void cp_async(void* shared, const void* global, bool valid = true) {
    const int n = valid ? kBytes : 0;
    if constexpr (kBytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                     "l"(global), "r"(n)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
                     "l"(global), "n"(kBytes), "r"(n)
                     : "memory");
    }
}

// Starts a copy of 16 bytes if `wanted`, without a branch.
#define QN_CP_ASYNC_IF(name, hint)                                                        \
    __device__ __forceinline__ void name(void* shared, const void* global, bool wanted) { \
        asm volatile(                                                                     \
            "{ .reg .pred p; setp.ne.b32 p, %2, 0;"                                       \
            " @p cp.async.cg.shared.global" hint " [%0], [%1], 16; }"                     \
            :                                                                             \
            : "r"(shared_address(shared)), "l"(global), "r"(int(wanted))                  \
            : "memory");                                                                  \
    }
QN_CP_ASYNC_IF(cp_async_if, "")
QN_CP_ASYNC_IF(cp_async_weights, ".L2::256B")  // L2 fetches a row's next chunk too
#undef QN_CP_ASYNC_IF

__device__ __forceinline__ void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending = 0>
__device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A barrier among n_threads of the block, in whole warps. `id` is 1 to 15.
__device__ __forceinline__ void sync_group(int id, int n_threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

// Counts at such a barrier, without waiting there.
__device__ __forceinline__ void arrive_at_group(int id, int n_threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

// ---- Tensor cores ----
// With g = lane / 4 and t = lane % 4, a lane holds these of the 16 x 8 result: d[0], d[1] in row g,
// columns 2t and 2t + 1; d[2], d[3] in row g + 8. Counting k in 32-bit words, a[0] to a[3] are
// (row, word) (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); b0, b1 are column g's words t, t + 4.

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the rows of matrix i.
__device__ __forceinline__ void ldmatrix(uint32_t (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ __forceinline__ void ldmatrix_trans(uint32_t (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit elements across the warp.
__device__ __forceinline__ uint32_t movmatrix(uint32_t x) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
    return x;
}

#define QN_MMA(name, Sum, sum, instruction)                                               \
    __device__ __forceinline__ void name(Sum(&d)[4], const uint32_t (&a)[4], uint32_t b0, \
                                         uint32_t b1) {                                   \
        asm("mma.sync.aligned." instruction                                               \
            " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"                                     \
            " {%0,%1,%2,%3};"                                                             \
            : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                  \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));              \
    }

// d += a b. tf32 operands are float32 bits, of which the low 13 are ignored.
QN_MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
QN_MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
QN_MMA(mma_tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
QN_MMA(mma_s8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
QN_MMA(mma_u8_s8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
#undef QN_MMA

// The same with sums in halves: d[0] holds row g's two, and d[1] row g + 8's.
__device__ __forceinline__ void mma_f16(uint32_t (&d)[2], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7},"
        " {%0,%1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Half as deep: words 0 to 3 only.
__device__ __forceinline__ void mma_s8_k16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6},"
        " {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// ---- Arithmetic ----

// Hides a value's origin from the compiler, which then cannot move what depends on it to before
// this point, nor its computation to after.
__device__ __forceinline__ int opaque(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

// The bits of a where `mask` has ones, and of b elsewhere. Compilers split it when `mask` is
// constant.
__device__ __forceinline__ uint32_t blend(uint32_t mask, uint32_t a, uint32_t b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

// Two halves, `low` first. Values beyond the format's range become its largest, not infinity.
__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
    uint32_t r;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
    uint32_t r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}

__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

}  // namespace qn::cuda
