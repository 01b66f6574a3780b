#include "emulator.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "ops/cuda/gpu.h"

// Saves the x86-64 System V ABI's callee-saved registers and changes stacks. swapcontext would add
// a system call to each of the 32 switches of every warp-wide instruction.
extern "C" void qn_switch_fiber(void** save, void* resume);
asm(R"(
    .text
qn_switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 170 * 1024, kPoison = 0xff;
constexpr size_t kPage = 4096, kStackBytes = 64 * 1024 + 320;  // staggered over the cache's sets

struct Copy {
    void* to;
    const void* from;
    int bytes, group;
};

struct Thread {
    void* stack;
    enum { ready, at_warp, at_barrier, polling, ended } state;
    int barrier;
    const std::function<bool()>* condition;
    std::vector<Copy> copies;
    int n_groups;
};

struct Warp {
    void* operands[kWarp];
    void (*operation)(void* const*);
    int n_arrived;
};

struct Block {
    void* shared;
    int n_alive, n_at_barrier[16];
};

// Those of the running cluster. A cooperative grid counts as one.
std::vector<Thread> threads;
Warp warps[kMaxThreads / kWarp];
std::vector<Block> blocks;
int n_threads, n_at_cluster_barriers, current;
unsigned first_block;
bool waited_for_inputs;
void* scheduler;
const std::function<void()>* body;
std::map<void*, std::pair<void*, size_t>> mappings;

void suspend() { qn_switch_fiber(&threads[current].stack, scheduler); }

int rank() { return current / int(blockDim.x); }

void open_barrier(int id) {
    blocks[rank()].n_at_barrier[id] = 0;
    for (unsigned i = 0; i < blockDim.x; ++i) {
        Thread& thread = threads[rank() * blockDim.x + i];
        if (thread.state == Thread::at_barrier && thread.barrier == id) {
            thread.state = Thread::ready;
        }
    }
}

void thread_main() {
    (*body)();
    threads[current].state = Thread::ended;
    Block& block = blocks[rank()];
    if (--block.n_alive == block.n_at_barrier[0]) open_barrier(0);
    suspend();
}

// Returns whether any of its lanes could run.
bool run_warp(int warp, bool backwards) {
    for (bool ran = false;; ran = true) {
        bool any = false;
        for (int i = 0; i < kWarp; ++i) {
            current = warp * kWarp + (backwards ? kWarp - 1 - i : i);
            Thread& thread = threads[current];
            if (thread.state == Thread::polling && (*thread.condition)())
                thread.state = Thread::ready;
            if (thread.state != Thread::ready) continue;
            threadIdx.x = current % blockDim.x, blockIdx.x = first_block + rank();
            qn_switch_fiber(&scheduler, thread.stack);
            any = true;
        }
        if (!any) return ran;
    }
}

void run_cluster(bool backwards) {
    static char* const stacks =
        static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    for (int i = 0; i < n_threads; ++i) {
        void** top = reinterpret_cast<void**>(stacks + (i + 1) * kStackBytes);
        top[-1] = nullptr;
        top[-2] = reinterpret_cast<void*>(thread_main);
        threads[i] = {top - 8, Thread::ready, 0, nullptr, {}, 0};
    }
    const int n_warps = n_threads / kWarp;
    n_at_cluster_barriers = 0;
    while (std::any_of(blocks.begin(), blocks.end(), [](const Block& b) { return b.n_alive; })) {
        bool ran = false;
        for (int i = 0; i < n_warps; ++i)
            ran |= run_warp(backwards ? n_warps - 1 - i : i, backwards);
        if (!ran) fail("deadlock: a barrier or a warp-wide instruction is missing some threads");
    }
}

}  // namespace

void fail(const char* complaint) {
    std::fprintf(stderr, "block (%u, %u, %u), thread %u: %s\n", blockIdx.x, blockIdx.y, blockIdx.z,
                 threadIdx.x, complaint);
    std::abort();
}

int n_sms() {
    const char* const count = std::getenv("EMULATED_SMS");
    return count ? std::atoi(count) : 12;
}

void run_grid(dim3 grid, dim3 block, int cluster, size_t shared_bytes,
              const std::function<void()>& kernel) {
    n_threads = int(block.x) * cluster;
    if (block.x % kWarp || block.x > 1024) fail("a block must be 1 to 32 whole warps");
    if (n_threads > kMaxThreads) fail("too many blocks must run together");
    if (!grid.x || !grid.y || !grid.z || grid.x % cluster || grid.y > 65535 || grid.z > 65535) {
        fail("the grid has an impossible size");
    }
    gridDim = grid, blockDim = block, body = &kernel, waited_for_inputs = false;
    threadIdx = {0, 0, 0};
    threads.resize(n_threads);
    blocks.assign(cluster, {});
    for (Block& b : blocks) b.shared = allocate(shared_bytes, shared_bytes % 1024 ? 128 : 1024);
    static bool backwards = false;
    for (unsigned i = 0; i < grid.x * grid.y * grid.z; i += cluster) {
        first_block = i % grid.x;
        blockIdx = {first_block, i / grid.x % grid.y, i / grid.x / grid.y};
        for (Block& b : blocks)
            std::memset(b.shared, kPoison, shared_bytes), b.n_alive = int(block.x);
        run_cluster(backwards = !backwards);
    }
    for (const Block& b : blocks) release(b.shared);
    if (!waited_for_inputs) fail("the grid never called wait_for_inputs()");
}

void* allocate(size_t bytes, size_t alignment) {
    bytes = (bytes + alignment - 1) / alignment * alignment;
    const size_t usable = (bytes + kPage - 1) / kPage * kPage, mapped = usable + 2 * kPage;
    char* base = static_cast<char*>(mmap(nullptr, mapped, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (base == MAP_FAILED || mprotect(base + kPage, usable, PROT_READ | PROT_WRITE)) {
        fail("out of memory");
    }
    std::memset(base + kPage, kPoison, usable);
    void* buffer = base + kPage + usable - bytes;
    mappings[buffer] = {base, mapped};
    return buffer;
}

void release(void* buffer) {
    if (auto node = mappings.extract(buffer)) munmap(node.mapped().first, node.mapped().second);
}

void note_wait_for_inputs() { waited_for_inputs = true; }

void* shared_of_block(int rank) { return blocks[rank].shared; }
void* dynamic_shared() { return shared_of_block(rank()); }

void barrier(int id, int expected) {
    threads[current].state = Thread::at_barrier;
    threads[current].barrier = id;
    arrive(id, expected ? expected : blocks[rank()].n_alive);
    suspend();
}

void arrive(int id, int expected) {
    if (++blocks[rank()].n_at_barrier[id] == expected) open_barrier(id);
}

void wait_until(const std::function<bool()>& condition) {
    threads[current].state = Thread::polling;
    threads[current].condition = &condition;
    suspend();
}

void cluster_barrier() {
    const int goal = (n_at_cluster_barriers++ / n_threads + 1) * n_threads;
    wait_until([goal] { return n_at_cluster_barriers >= goal; });
}

void meet_warp(void* operands, void (*operation)(void* const*)) {
    Warp& warp = warps[current / kWarp];
    if (warp.n_arrived && warp.operation != operation) fail("lanes meet at different instructions");
    warp.operation = operation;
    warp.operands[current % kWarp] = operands;
    threads[current].state = Thread::at_warp;
    if (++warp.n_arrived == kWarp) {
        warp.n_arrived = 0;
        operation(warp.operands);
        for (int i = 0; i < kWarp; ++i) threads[current / kWarp * kWarp + i].state = Thread::ready;
    }
    suspend();
}

void start_copy(void* to, const void* from, int bytes) {
    if ((uintptr_t(to) | uintptr_t(from)) % unsigned(bytes)) fail("misaligned cp.async");
    std::memset(to, kPoison, size_t(bytes));
    threads[current].copies.push_back({to, from, bytes, threads[current].n_groups});
}

void commit_copies() { ++threads[current].n_groups; }

void finish_copies(int pending_groups) {
    Thread& thread = threads[current];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group < thread.n_groups - pending_groups; ++copy) {
        static const char zeros[16] = {};
        std::memcpy(copy->to, copy->from ? copy->from : zeros, size_t(copy->bytes));
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace emulator

int qn::cuda::compiled_architecture() { return 90; }
