// Threads that work through tasks while their owner does something else.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace qn {

// Tasks that have not started when it is destroyed never do.
class Background {
public:
    explicit Background(int n_workers) : n_workers_(n_workers) {}

    ~Background() {
        {
            const std::lock_guard lock(mutex_);
            is_over_ = true;
        }
        changed_.notify_all();
        for (std::thread& thread : threads_) thread.join();
    }

    // Some worker calls task(its index). The first task starts the threads.
    template <class Task>
    std::future<void> submit(Task task) {
        const std::lock_guard lock(mutex_);
        while (int(threads_.size()) < n_workers_)
            threads_.emplace_back(&Background::work, this, int(threads_.size()));
        changed_.notify_one();
        return tasks_.emplace_back(std::move(task)).get_future();
    }

private:
    void work(int worker) {
        while (true) {
            std::unique_lock lock(mutex_);
            changed_.wait(lock, [&] { return is_over_ || !tasks_.empty(); });
            if (is_over_) return;
            std::packaged_task<void(int)> task = std::move(tasks_.front());
            tasks_.pop_front();
            lock.unlock();
            task(worker);
        }
    }

    const int n_workers_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::packaged_task<void(int)>> tasks_;
    bool is_over_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace qn
