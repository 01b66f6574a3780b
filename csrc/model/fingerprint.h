// Hashes that tell whether saved state belongs to a model. They read the weights as the loader
// presents them, so devices, shards and repairs make no difference. Session files hold them:
// neither the hashes nor what they are fed may change.
#pragma once

#include <atomic>
#include <future>
#include <vector>

#include "model/config.h"
#include "model/recipe.h"

namespace qn {

// A large model has 70,000 experts' matrices, which takes seconds to sample from a cold disk. So a
// thread starts on them with the load, and only whoever wants the result waits for it.
class Fingerprinter {
public:
    // Both must outlive it.
    Fingerprinter(const Config& config, const std::vector<Recipe>& recipes);
    ~Fingerprinter();

    // Of the files as they were when they were opened.
    qn_fingerprints get() const;

    // Reads the files again.
    bool still_holds() const;

private:
    qn_fingerprints take() const;
    qn_fingerprints take_from_unwritten_files() const;
    bool lost_thread() const;

    const Config& config_;
    const std::vector<Recipe>& recipes_;
    const int process_;
    std::atomic<bool> cancelled_{false};
    std::shared_future<qn_fingerprints> result_;
};

}  // namespace qn
