// The instructions of compute capability 9.0 alone: tiled copies, clusters and
// warpgroup products. Sources that include this are compiled for sm_90a only. The emulator has a
// twin.
#pragma once

#include <cuda.h>

#include "base/error.h"
#include "ops/cuda/barrier.cuh"
#include "ops/cuda/launch.h"
#include "ops/cuda/swizzle.cuh"

namespace qn::cuda {

// ---- Warpgroups hand registers to each other ----

template <int kCount>
__device__ __forceinline__ void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void yield_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// ---- Tiled copies ----

// A matrix of halves in global memory, to be copied in panels. Pass it as a __grid_constant__.
using TileMap = CUtensorMap;

// Rows past n_rows read as zeros.
inline TileMap map_tiles(const void* data, int64_t n_rows, int64_t row_bytes, int panel_rows) {
    // Looked up at run time, so that the library also loads where there is no driver.
    static const auto encode = [] {
        void* function = nullptr;
#if CUDART_VERSION >= 12050
        const auto status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                             12000, cudaEnableDefault);
#else
        const auto status =
            cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
        check(status, "find the driver's tensor maps");
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t shape[] = {cuuint64_t(row_bytes / 2), cuuint64_t(n_rows)}, stride = row_bytes;
    const cuuint32_t panel[] = {kPanel, cuuint32_t(panel_rows)}, steps[] = {1, 1};
    TileMap map;
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(data), shape,
                          &stride, panel, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        throw Error(QN_DEVICE_ERROR, "CUDA could not describe a matrix to the copy engine");
    }
    return map;
}

// Starts a copy of one panel of a SwizzledTile, whose bytes `barrier` must expect.
__device__ __forceinline__ void copy_panel(void* panel, const TileMap& map, int row, int column,
                                           Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(panel)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
}

// Shows this thread's stores in shared memory to the copy engine and to wgmma. A barrier must
// follow.
__device__ __forceinline__ void publish_to_tensor_cores() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Clusters ----

// A barrier of all threads of the cluster, after which its blocks may use each other's Barriers. It
// orders no other stores, and so does not wait for them.
__device__ __forceinline__ void sync_cluster() {
    asm volatile(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
        "barrier.cluster.wait;" ::
            : "memory");
}

// Stores x in the shared memory of the cluster's block `rank`, whose `barrier` must expect it. Both
// places are named by their addresses in this block.
__device__ __forceinline__ void send_to_block(int rank, float* to, float x, Barrier& barrier) {
    asm volatile(
        "{ .reg .b32 to, barrier;\n"
        "mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [barrier]; }" ::
            "r"(shared_address(to)),
        "r"(__float_as_uint(x)), "r"(shared_address(&barrier)), "r"(rank)
        : "memory");
}

// ---- Warpgroup products of halves ----
// They are 64 rows high and 16 deep, and asynchronous. Each warp holds 16 rows as mma_f16 would.

__device__ __forceinline__ void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending groups are unfinished, and keeps the uses of `d` below the wait.
template <int kPending, int kTiles>
__device__ __forceinline__ void wgmma_wait(float (&d)[kTiles][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}

#define QN_TILE(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define QN_4_TILES(i) QN_TILE(i), QN_TILE(i + 1), QN_TILE(i + 2), QN_TILE(i + 3)
#define QN_FIRST_32                                                                              \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24," \
    "%25,%26,%27,%28,%29,%30,%31"

// d = a b^T, plus d if `add`. Both operands are descriptors of tiles whose depth runs across.
__device__ __forceinline__ void wgmma(float (&d)[8][4], uint64_t a, uint64_t b, bool add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %34, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" QN_FIRST_32
        "}, %32, %33, add, 1, 1, 0, 0; }"
        : QN_4_TILES(0), QN_4_TILES(4)
        : "l"(a), "l"(b), "r"(int(add)));
}

__device__ __forceinline__ void wgmma(float (&d)[10][4], uint64_t a, uint64_t b, bool add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %42, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n80k16.f32.f16.f16 {" QN_FIRST_32
        ",%32,%33,%34,%35,%36,%37,%38,%39}, %40, %41, add, 1, 1, 0, 0; }"
        : QN_4_TILES(0), QN_4_TILES(4), QN_TILE(8), QN_TILE(9)
        : "l"(a), "l"(b), "r"(int(add)));
}

// d[0] to d[15] += a b, where b describes a tile whose depth runs down.
__device__ __forceinline__ void wgmma_128(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" QN_FIRST_32
        ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,"
        "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
        : QN_4_TILES(0), QN_4_TILES(4), QN_4_TILES(8), QN_4_TILES(12)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// d[0] to d[kColumns / 8 - 1] += a b^T, where b describes a tile whose depth runs across.
template <int kColumns>
__device__ __forceinline__ void wgmma_across(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
#define QN_ISSUE(n, registers, operands, ...)                                         \
    if constexpr (kColumns == n)                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" registers \
                 "}, " operands ", 1, 1, 1, 0;"                                       \
                 : __VA_ARGS__                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define QN_FIRST_48 QN_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
    static_assert(kColumns == 16 || kColumns == 80 || (kColumns % 32 == 0 && kColumns <= 128));
    QN_ISSUE(16, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11}, %12", QN_TILE(0), QN_TILE(1));
    QN_ISSUE(32, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20",
             QN_4_TILES(0));
    QN_ISSUE(64, QN_FIRST_32, "{%32,%33,%34,%35}, %36", QN_4_TILES(0), QN_4_TILES(4));
    QN_ISSUE(80, QN_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39", "{%40,%41,%42,%43}, %44",
             QN_4_TILES(0), QN_4_TILES(4), QN_TILE(8), QN_TILE(9));
    QN_ISSUE(96, QN_FIRST_48, "{%48,%49,%50,%51}, %52", QN_4_TILES(0), QN_4_TILES(4),
             QN_4_TILES(8));
    QN_ISSUE(128, QN_FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63",
             "{%64,%65,%66,%67}, %68", QN_4_TILES(0), QN_4_TILES(4), QN_4_TILES(8), QN_4_TILES(12));
#undef QN_FIRST_48
#undef QN_ISSUE
}

#undef QN_TILE
#undef QN_4_TILES
#undef QN_FIRST_32

}  // namespace qn::cuda
