// What a sampler does to single tokens' logits: biases, penalties and a mask.
#pragma once

#include <cstdint>
#include <deque>
#include <unordered_map>
#include <vector>

#include "qwen3next.h"

namespace qn {

class Adjustments {
public:
    struct Entry {
        float bias = 0;
        int count = 0;  // within the penalties' window
    };

    explicit Adjustments(const qn_sampler_options& options);

    // Moves the penalties' window on.
    void accept(int32_t token);

    // A bit for each token, set if it may be chosen. Without words all may.
    void set_mask(const uint32_t* words, size_t count) { mask_.assign(words, words + count); }
    const std::vector<uint32_t>& mask() const { return mask_; }

    // The tokens with a bias or a penalty, and the most that there will ever be.
    const std::unordered_map<int32_t, Entry>& entries() const { return entries_; }
    size_t max_entries() const { return n_biases_ + window_size_; }
    bool can_raise() const { return can_raise_; }

    // -inf if the token must not be chosen. It never falls as `logit` grows.
    float apply(int32_t token, float logit) const;

private:
    size_t window_size_, n_biases_;
    float repeat_, frequency_, presence_;
    bool can_raise_;
    std::deque<int32_t> window_;
    std::unordered_map<int32_t, Entry> entries_;
    std::vector<uint32_t> mask_;
};

}  // namespace qn
