#include "base/fault_trap.h"

#include <atomic>
#include <cstdint>
#include <mutex>

#ifndef _WIN32
#include <signal.h>
#include <sys/mman.h>
#endif

namespace qn {

// The signal handler walks these without a lock, so they are reused and never freed.
struct FaultTrap::Entry {
    std::atomic<bool> taken{true}, sprung{false};
    std::atomic<uintptr_t> start{0};
    std::atomic<size_t> size{0};
    Entry* next = nullptr;
};

namespace {

std::atomic<FaultTrap::Entry*> entries{nullptr};

FaultTrap::Entry& take_entry() {
    for (FaultTrap::Entry* entry = entries; entry; entry = entry->next) {
        if (!entry->taken.exchange(true)) return *entry;
    }
    auto* const entry = new FaultTrap::Entry;
    while (!entries.compare_exchange_weak(entry->next, entry)) continue;
    return *entry;
}

#ifdef _WIN32

void install_handler() {}  // Windows does not let a mapped file shrink

#else

struct sigaction previous;

void on_bus_error(int number, siginfo_t* info, void* context) {
    for (FaultTrap::Entry* entry = entries; entry; entry = entry->next) {
        const size_t size = entry->size;
        const uintptr_t start = entry->start;
        if (uintptr_t(info->si_addr) - start >= size) continue;
        entry->sprung = true;
        const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        if (mmap(reinterpret_cast<void*>(start), size, PROT_READ, flags, -1, 0) != MAP_FAILED)
            return;
    }
    if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(number, info, context);
    sigaction(number, &previous, nullptr);
    raise(number);
}

void install_handler() {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &previous);
}

#endif

}  // namespace

FaultTrap::FaultTrap(const char* data, size_t size) : entry_(take_entry()) {
    static std::once_flag installed;
    std::call_once(installed, install_handler);
    entry_.sprung = false;
    entry_.start = uintptr_t(data);
    entry_.size = size;
}

FaultTrap::~FaultTrap() {
    entry_.size = 0;
    entry_.taken = false;
}

bool FaultTrap::has_sprung() const { return entry_.sprung; }

}  // namespace qn
