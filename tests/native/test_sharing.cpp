// How the products' work is found and divided.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "base/error.h"
#include "harness.h"
#include "ops/cpu/products/choices.h"
#include "ops/cpu/products/ranges.h"

namespace qn::test {
namespace {

using namespace cpu;

// The threads of a node, of which the last `n_late` start when the others are done.
void run_node(RangeQueue& queue, int count, int most, int n_threads, int n_late) {
    std::vector<std::atomic<int>> runs(count);
    std::atomic<bool> valid{true};
    const auto work = [&](int thread) {
        queue.share(count, most, thread, n_threads, [&](RangeQueue::Claim claim) {
            const int done = std::min(claim.count, 3);
            if (claim.count > most || claim.first + done + claim.follows(done) > count)
                valid = false;
            for (int i = 0; i < done; ++i) ++runs[claim.first + i];
            return done;
        });
    };
    std::vector<std::thread> threads;
    for (int thread = 0; thread < n_threads - n_late; ++thread) threads.emplace_back(work, thread);
    for (std::thread& thread : threads) thread.join();
    const auto once = [&] { return std::count(runs.begin(), runs.end(), 1) == count; };
    const bool without_late = once();
    for (int thread = n_threads - n_late; thread < n_threads; ++thread) work(thread);
    expect(valid && without_late && once(), join(count, " tasks on ", n_threads, " threads"));
}

QN_TEST(range_queue_runs_each_task_once) {
    RangeQueue queue;
    for (int count : {0, 1, 5, 64, 5000}) {
        run_node(queue, count, 1, 1, 0);
        run_node(queue, count, 1, 3, 0);
        run_node(queue, count, 7, 4, 1);
        run_node(queue, count, 1000, 300, 298);
    }
}

std::vector<int> chosen(const std::vector<float>& logits, int n_used) {
    std::vector<Choice> choices(n_used);
    choose_experts(logits.data(), int(logits.size()), n_used, choices.data());
    std::vector<int> experts;
    for (const Choice& choice : choices) experts.push_back(choice.expert);
    return experts;
}

QN_TEST(choice_takes_the_largest_logits) {
    using Experts = std::vector<int>;
    expect(chosen({1, 5, 2, 4, 3}, 3) == Experts{1, 3, 4}, "distinct logits");
    expect(chosen({1, 2, 2, 1, 2}, 2) == Experts{1, 2}, "the first among equals");
    expect(chosen({NAN, 1, NAN, -INFINITY, 2}, 3) == Experts{4, 1, 0}, "some NaN");
    expect(chosen({NAN, NAN, NAN}, 3) == Experts{0, 1, 2}, "all NaN");

    const float logits[] = {200, -300, 200 + std::log(3.0f)};
    Choice two[2];
    choose_experts(logits, 3, 2, two);
    expect_close({two[0].weight, two[1].weight}, {0.75, 0.25}, 1e-5, "softmax of large logits");
}

}  // namespace
}  // namespace qn::test
