// Runs CUDA kernels on the CPU: blocks or clusters one after another, and their threads as fibers.
//
// It is unkind on purpose. A warp runs as far ahead of the others as barriers allow, in an order
// that alternates; asynchronous copies land only when waited for; dynamic shared memory and new
// buffers start as NaN; and a buffer ends at a page that faults.
#pragma once

#include <cstddef>
#include <functional>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

[[noreturn]] void fail(const char* complaint);

// Few, so that small inputs already take several waves, unless EMULATED_SMS names a number.
int n_sms();

void run_grid(dim3 blocks, dim3 threads, int cluster, size_t shared_bytes,
              const std::function<void()>& kernel);

void* allocate(size_t bytes, size_t alignment = 128);
void release(void* buffer);

// ---- For a kernel's threads ----

void note_wait_for_inputs();
void* dynamic_shared();
void* shared_of_block(int rank);  // of this cluster

// n_threads = 0 stands for all that have not ended.
void barrier(int id, int n_threads);
void arrive(int id, int n_threads);
void cluster_barrier();

void wait_until(const std::function<bool()>& condition);

// Once the whole warp has arrived, calls `operation` with each lane's `operands`.
void meet_warp(void* operands, void (*operation)(void* const* lanes));

// Copies zeros if `from` is null.
void start_copy(void* to, const void* from, int bytes);
void commit_copies();
void finish_copies(int pending_groups);

// A warp-wide instruction. Lane holds one lane's operands and has `static void run(Lane* const*)`.
template <class Lane>
Lane collective(Lane mine) {
    meet_warp(&mine, [](void* const* lanes) { Lane::run(reinterpret_cast<Lane* const*>(lanes)); });
    return mine;
}

}  // namespace emulator
