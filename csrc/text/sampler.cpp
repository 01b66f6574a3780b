#include "text/sampler.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "model/config.h"

namespace qn {
namespace {

constexpr int kMaxCandidates = 1024;
constexpr int kMaxPenaltyWindow = 1 << 24;

bool is_better(const Candidate& a, const Candidate& b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

// One pass with a heap: nearly every logit fails the one comparison with the worst that is kept.
std::vector<Candidate> best_of(const float* logits, int n_vocab, int count) {
    std::vector<Candidate> heap;
    for (int32_t token = 0; token < count; ++token) heap.push_back({token, logits[token]});
    std::make_heap(heap.begin(), heap.end(), is_better);
    float worst = heap.front().logit;
    for (int32_t token = count; token < n_vocab; ++token) {
        if (!(logits[token] > worst)) continue;
        std::pop_heap(heap.begin(), heap.end(), is_better);
        heap.back() = {token, logits[token]};
        std::push_heap(heap.begin(), heap.end(), is_better);
        worst = heap.front().logit;
    }
    return heap;
}

void require_number(float logit) {
    if (logit < INFINITY) return;
    throw Error(QN_MODEL_FILE_ERROR, "The model's logits are NaN or infinite. ",
                "`qwen3next-ggml gguf check --deep` finds damaged weights.");
}

}  // namespace

Sampler::Sampler(const qn_sampler_options& options)
    : chain_(llama_sampler_chain_init(llama_sampler_chain_default_params())) {
    const auto within = [](float value, float least, float most) {
        return value >= least && value <= most;
    };
    require(within(options.temperature, 0, 1e6f), "temperature must be from 0 to 1e6.");
    require(options.top_k >= 0, "top_k must not be negative.");
    require(within(options.top_p, 0, 1) && within(options.min_p, 0, 1),
            "top_p and min_p must be from 0 to 1.");
    require(options.penalty_last_n >= 0 && options.penalty_last_n <= kMaxPenaltyWindow,
            "penalty_last_n must be from 0 to ", kMaxPenaltyWindow, '.');
    require(within(options.repeat_penalty, 1e-6f, 1e6f),
            "repeat_penalty must be from 1e-6 to 1e6.");
    require(within(options.frequency_penalty, -1e6f, 1e6f) &&
                within(options.presence_penalty, -1e6f, 1e6f),
            "frequency_penalty and presence_penalty must be from -1e6 to 1e6.");

    const auto add = [&](llama_sampler* step) { llama_sampler_chain_add(chain_.get(), step); };
    const bool penalised = options.penalty_last_n > 0 &&
                           (options.repeat_penalty != 1 || options.frequency_penalty != 0 ||
                            options.presence_penalty != 0);
    if (penalised) {
        add(llama_sampler_init_penalties(kMaxVocab, options.penalty_last_n, options.repeat_penalty,
                                         options.frequency_penalty, options.presence_penalty));
    }
    // Below this, dividing by the temperature could overflow, and the choice is greedy anyway.
    const bool greedy = options.temperature < 1e-6f;
    if (greedy) {
        add(llama_sampler_init_greedy());
    } else {
        add(llama_sampler_init_top_k(options.top_k));
        add(llama_sampler_init_top_p(options.top_p, 1));
        add(llama_sampler_init_min_p(options.min_p, 1));
        add(llama_sampler_init_temp(options.temperature));
        add(llama_sampler_init_dist(options.seed == LLAMA_DEFAULT_SEED ? 0x9e3779b9
                                                                       : options.seed));
    }

    // Penalties that only lower logits can push at most their window's tokens out of the top k.
    const bool rewards =
        options.repeat_penalty < 1 || options.frequency_penalty < 0 || options.presence_penalty < 0;
    const int64_t kept = greedy ? 1 : options.top_k;
    const int64_t count = kept + (penalised ? options.penalty_last_n : 0);
    n_candidates_ = kept == 0 || (penalised && rewards) || count > kMaxCandidates ? 0 : int(count);
}

int32_t Sampler::sample(const float* logits, int n_vocab) {
    if (n_candidates_ > 0) {
        const int count = std::min(n_candidates_, n_vocab);
        std::for_each(logits, logits + count, require_number);
        return sample(best_of(logits, n_vocab, count));
    }
    choices_.resize(n_vocab);
    for (int32_t token = 0; token < n_vocab; ++token) {
        require_number(logits[token]);
        choices_[token] = {token, logits[token], 0};
    }
    return choose();
}

int32_t Sampler::sample(std::vector<Candidate> candidates) {
    for (const Candidate& candidate : candidates) require_number(candidate.logit);
    // A fixed order and number, so that a seed gives one text whoever found the candidates.
    std::sort(candidates.begin(), candidates.end(), is_better);
    candidates.resize(std::min(candidates.size(), size_t(n_candidates_)));
    choices_.clear();
    for (const auto& [token, logit] : candidates) choices_.push_back({token, logit, 0});
    return choose();
}

int32_t Sampler::choose() {
    llama_token_data_array array{choices_.data(), choices_.size(), -1, false};
    llama_sampler_apply(chain_.get(), &array);
    if (array.selected < 0 || size_t(array.selected) >= array.size) require_number(NAN);
    const int32_t token = array.data[array.selected].id;
    accept(token);
    return token;
}

}  // namespace qn
