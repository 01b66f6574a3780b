// Barriers in shared memory, and the copies that report to them. The emulator has a twin.
#pragma once

#include "ops/cuda/ptx.cuh"

namespace qn::cuda {

// Code may use the copy engine where this is true, and run that where the GPU has_bulk_copy.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasCopyEngine = false;
#else
inline constexpr bool kHasCopyEngine = true;
#endif

// A phase ends when all have arrived and the expected bytes have landed. Phases are counted from 0,
// and one that is asked about must be the current one or the one before.
class Barrier {
public:
    __device__ void init(int n_arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(n_arrivals)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    // Needs the copy engine.
    __device__ void arrive_and_wait() {
        asm volatile(
            "{ .reg .b64 state; .reg .pred done; mbarrier.arrive.shared.b64 state, [%0];\n"
            "again: mbarrier.try_wait.shared.b64 done, [%0], state;\n"
            "@!done bra again; }" ::"r"(address())
            : "memory");
    }

    // Stands in for others, but not for the last.
    __device__ void arrive_for(int n_arrivals) {
        asm volatile("mbarrier.arrive.noComplete.shared.b64 _, [%0], %1;" ::"r"(address()),
                     "r"(n_arrivals)
                     : "memory");
    }

    // Arrives once all of this thread's cp_async() so far have landed.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
    }

    // Needs the copy engine.
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()),
                     "r"(bytes)
                     : "memory");
    }

    __device__ bool has_ended(unsigned phase) {
        uint32_t ended;
        asm volatile(
            "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
            " selp.b32 %0, 1, 0, p; }"
            : "=r"(ended)
            : "r"(address()), "r"(phase % 2)
            : "memory");
        return ended;
    }

    // How a GPU without the copy engine waits. Warps that did not sleep would crowd out the others'
    // use of shared memory.
    __device__ void poll(unsigned phase) {
        while (!has_ended(phase)) __nanosleep(20);
    }

    __device__ void wait(unsigned phase) {
        if constexpr (kHasCopyEngine) {
            asm volatile(
                "{ .reg .pred done;\n"
                "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                "@!done bra again; }" ::"r"(address()),
                "r"(phase % 2)
                : "memory");
        } else {
            poll(phase);
        }
    }

private:
    __device__ uint32_t address() const { return shared_address(&state_); }

    uint64_t state_;
};

// ---- The copy engine ----

// Shows it a barrier that this thread has initialised. A block barrier must follow.
__device__ __forceinline__ void publish_to_copy_engine() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// On the RTX 50, a copy to shared::cluster is a call into the driver, whose stack takes gigabytes.
#if CUDART_VERSION >= 12080
#define QN_OWN_SHARED "shared::cta"
#else
#define QN_OWN_SHARED "shared::cluster"
#endif

// Starts a copy of whole 16-byte units, which `barrier` must expect and L2 need not keep.
__device__ __forceinline__ void copy_bytes(void* shared, const void* global, int bytes,
                                           Barrier& barrier) {
    constexpr uint64_t kEvictFirst = 0x12f0000000000000;
    asm volatile("cp.async.bulk." QN_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "l"(kEvictFirst)
                 : "memory");
}

#undef QN_OWN_SHARED

// The same, but only as far as L2.
__device__ __forceinline__ void prefetch_bytes(const void* global, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

}  // namespace qn::cuda
