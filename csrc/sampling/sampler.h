// Chooses the tokens of one reply. The n-th depends on the seed, on n and on its logits, and never
// on the step or the row that computed them, or on who found the candidates.
#pragma once

#include "runtime/logits.h"
#include "sampling/adjustments.h"

namespace qn {

class Sampler {
public:
    explicit Sampler(const qn_sampler_options& options);

    // How many candidates a step should find for it: 1, 64, 256 or 1024. Fewer only cost time.
    int n_candidates() const;

    // For the row from which it will choose after `rows_ahead` others.
    DrawRequest request(int rows_ahead) const;

    // Shows the penalties a token that it did not choose.
    void accept(int32_t token) { adjustments_.accept(token); }

    void set_mask(const uint32_t* words, size_t count) { adjustments_.set_mask(words, count); }

    // Chooses a token, and accepts it.
    int32_t sample(Logits& logits, int row);

    // The log-probability of the oldest choice not yet taken, then those of the best tokens there.
    // Returns how many it wrote, at most 1 + n_logprobs.
    size_t take_logprobs(qn_token_value* values);

private:
    DrawRequest draw(int rows_ahead) const;
    void record_logprobs(Logits& logits, int row, const std::optional<Summary>& summary,
                         int32_t token);

    Adjustments adjustments_;
    size_t top_k_;
    float top_p_, min_p_, coldness_;
    int n_logprobs_;
    uint64_t seed_, n_sampled_ = 0;
    std::deque<std::vector<qn_token_value>> logprobs_;
};

}  // namespace qn
