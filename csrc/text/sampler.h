// A chain of libllama's samplers.
#pragma once

#include <llama-cpp.h>

#include <vector>

#include "ops/candidates.h"
#include "qwen3next.h"

namespace qn {

class Sampler {
public:
    explicit Sampler(const qn_sampler_options& options);

    // How many of the best logits decide the choice; 0 if all do.
    int n_candidates() const { return n_candidates_; }

    void accept(int32_t token) { llama_sampler_accept(chain_.get(), token); }

    // Both choose the same token for the same logits, and accept it.
    int32_t sample(const float* logits, int n_vocab);
    int32_t sample(std::vector<Candidate> candidates);

private:
    int32_t choose();

    llama_sampler_ptr chain_;
    int n_candidates_;
    std::vector<llama_token_data> choices_;
};

}  // namespace qn
