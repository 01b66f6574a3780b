// Short-lived threads for bulk copies outside the graph.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <future>
#include <vector>

namespace qn {

// Calls task(index, worker) for every index below `count`, on up to `n_workers` threads, the
// caller's among them. A task's exception is rethrown.
template <class Task>
void parallel_for(size_t count, int n_workers, const Task& task) {
    std::atomic<size_t> next{0};
    const auto work = [&](int worker) {
        for (size_t index; (index = next++) < count;) task(index, worker);
    };
    std::vector<std::future<void>> others;
    for (int worker = 1; worker < n_workers && size_t(worker) < count; ++worker) {
        others.push_back(std::async(std::launch::async, work, worker));
    }
    work(0);
    for (auto& other : others) other.get();
}

}  // namespace qn
