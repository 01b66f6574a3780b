// Shares a node's work among its threads.
#pragma once

#include <atomic>

namespace qn::cpu {

// Threads claim tasks as they become free, so a slow core delays the barrier by one task at most.
// One queue serves any number of nodes, as long as a barrier lies between them.
class TaskQueue {
public:
    // Every thread of the node calls it with the same count; run(i) happens once for each i.
    template <class Run>
    void share(int count, int thread, int n_threads, Run&& run) {
        if (count <= n_threads) {
            if (thread < count) run(thread);
            return;
        }
        for (int task = thread; task < count;) {
            run(task);
            const int finished = finished_.fetch_add(1, std::memory_order_relaxed);
            if (finished == count - 1) finished_.store(0, std::memory_order_relaxed);
            task = n_threads + finished;
        }
    }

private:
    alignas(64) std::atomic<int> finished_{0};
};

}  // namespace qn::cpu
