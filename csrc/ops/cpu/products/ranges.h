// Shares work among a node's threads so that each streams through memory of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace qn::cpu {

// Each thread has a range of consecutive tasks, so it knows what to prefetch. When that is done it
// takes tasks from the far ends of the others' ranges. One queue serves any number of nodes, as
// long as a barrier lies between them.
class RangeQueue {
public:
    // Every thread of the node calls it with the same count. run(i, goes_on) happens once for each
    // i; goes_on tells whether this thread is likely to run i + 1 next.
    template <class Run>
    void share(int count, int thread, int n_threads, Run&& run) {
        const int n_ranges = std::min(n_threads, kMaxRanges);
        for (int i = 0; i < n_ranges; ++i) {
            const int range = (thread + i) % n_ranges;
            const int begin = int(int64_t(count) * range / n_ranges);
            const int end = int(int64_t(count) * (range + 1) / n_ranges);
            std::atomic<uint64_t>& taken = ranges_[range].taken;
            const auto remains = [&](uint64_t t) { return begin + front(t) + back(t) < end; };
            while (remains(taken.load(std::memory_order_relaxed))) {
                const bool own = range == thread;
                const uint64_t t = taken.fetch_add(own ? 1 : kBack, std::memory_order_relaxed);
                if (!remains(t)) break;
                run(own ? begin + front(t) : end - 1 - back(t), own && remains(t + 1));
            }
        }
        if (n_finished_.fetch_add(1, std::memory_order_acq_rel) == n_threads - 1) {
            for (int i = 0; i < n_ranges; ++i) ranges_[i].taken.store(0, std::memory_order_relaxed);
            n_finished_.store(0, std::memory_order_relaxed);
        }
    }

private:
    static constexpr int kMaxRanges = 128;
    static constexpr uint64_t kBack = uint64_t(1) << 32;
    static int front(uint64_t taken) { return int(taken % kBack); }
    static int back(uint64_t taken) { return int(taken / kBack); }

    struct alignas(128) Range {
        std::atomic<uint64_t> taken{0};  // how many from the front, and from the back
    };

    Range ranges_[kMaxRanges];
    alignas(128) std::atomic<int> n_finished_{0};
};

}  // namespace qn::cpu
