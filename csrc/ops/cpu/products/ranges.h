// Shares work among a node's threads so that each streams through memory of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace qn::cpu {

// Each thread has a range of consecutive tasks, so it knows what to prefetch. When that is done it
// takes tasks from the far ends of the others' ranges. Claims are long at first, which streams
// best, and short at the end, which evens out the threads: half of what another's range has left,
// and two thirds of one's own, the share of a core that is half as fast as its neighbour.
// One queue serves any number of nodes, as long as a barrier lies between them.
class RangeQueue {
public:
    struct Claim {
        int first, count;
        bool goes_on;  // this thread will probably get the tasks that follow too

        // Whether this thread will go on to the task after its first `done`.
        bool follows(int done) const { return done < count || goes_on; }
    };

    // Every thread of the node calls it with the same count. run(claim) gets at most `most` tasks,
    // does one or more from their front, and returns how many.
    template <class Run>
    void share(int count, int most, int thread, int n_threads, Run&& run) {
        const int n_ranges = std::min(n_threads, kMaxRanges);
        const auto bound = [&](int range) { return int(int64_t(count) * range / n_ranges); };
        for (int i = 0; i < n_ranges; ++i) {
            const int range = (thread + i) % n_ranges;
            for (Claim claim; (claim = ranges_[range].take(bound(range), bound(range + 1), most,
                                                           range == thread))
                                  .count > 0;) {
                while (claim.count > 0) {
                    const int done = run(claim);
                    claim.first += done;
                    claim.count -= done;
                }
            }
        }
        if (n_finished_.fetch_add(1, std::memory_order_acq_rel) == n_threads - 1) {
            for (int i = 0; i < n_ranges; ++i) ranges_[i].taken.store(0, std::memory_order_relaxed);
            n_finished_.store(0, std::memory_order_relaxed);
        }
    }

private:
    static constexpr int kMaxRanges = 128;

    struct alignas(128) Range {
        std::atomic<uint64_t> taken{
            0};  // how many from the back, and in the low half from the front

        Claim take(int begin, int end, int most, bool from_front) {
            for (uint64_t before = taken.load(std::memory_order_relaxed);;) {
                const int first = begin + int(before & 0xffffffff), last = end - int(before >> 32);
                const int left = last - first;
                const int count = std::min(most, from_front ? left - left / 3 : left - left / 2);
                const uint64_t after = before + (uint64_t(count) << (from_front ? 0 : 32));
                if (count == 0 ||
                    taken.compare_exchange_weak(before, after, std::memory_order_relaxed)) {
                    return {from_front ? first : last - count, count,
                            from_front && first + count < last};
                }
            }
        }
    };

    Range ranges_[kMaxRanges];
    alignas(128) std::atomic<int> n_finished_{0};
};

}  // namespace qn::cpu
