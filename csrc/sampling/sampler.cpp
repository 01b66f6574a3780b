#include "sampling/sampler.h"

#include <algorithm>

#include "model/config.h"
#include "sampling/row.h"

namespace qn {
namespace {

// Beyond this many, adjusted tokens rarely push what top-k keeps out of the candidates.
constexpr size_t kMaxSpareCandidates = 192;

}  // namespace

Sampler::Sampler(const qn_sampler_options& options)
    : adjustments_(options),
      top_p_(options.top_p),
      min_p_(options.min_p),
      n_logprobs_(options.n_logprobs),
      seed_(random_bits(0, options.seed)) {
    require(options.temperature >= 0 && options.temperature <= 1e6f,
            "temperature must be from 0 to 1e6.");
    require(options.top_k >= 0, "top_k must not be negative.");
    require(top_p_ >= 0 && top_p_ <= 1 && min_p_ >= 0 && min_p_ <= 1,
            "top_p and min_p must be from 0 to 1.");
    require(n_logprobs_ >= -1 && n_logprobs_ <= Candidates::kMaxCount,
            "logprobs must be from 0 to ", Candidates::kMaxCount, '.');
    // Below this, dividing by the temperature could overflow, and the choice is greedy anyway.
    const bool greedy = options.temperature < 1e-6f;
    top_k_ = greedy ? 1 : options.top_k > 0 ? options.top_k : kMaxVocab;
    coldness_ = greedy ? 1 : 1 / options.temperature;
}

int Sampler::n_candidates() const {
    const size_t n_spare = std::min(adjustments_.max_entries(), kMaxSpareCandidates) +
                           (adjustments_.mask().empty() ? 0 : top_k_ / 4 + 1);
    const size_t n_ranked = top_k_ <= Candidates::kMaxCount ? top_k_ + n_spare : 64;
    const int wanted = std::max(int(n_ranked), n_logprobs_);
    return wanted == 1 ? 1 : wanted <= 64 ? 64 : wanted <= 256 ? 256 : Candidates::kMaxCount;
}

DrawRequest Sampler::draw(int rows_ahead) const {
    return {random_bits(seed_, n_sampled_ + rows_ahead), coldness_};
}

DrawRequest Sampler::request(int rows_ahead) const {
    const size_t n_ranked = top_k_ + std::min(adjustments_.max_entries(), kMaxSpareCandidates);
    return n_ranked > Candidates::kMaxCount ? draw(rows_ahead) : DrawRequest{};
}

int32_t Sampler::sample(Logits& logits, int row) {
    const std::optional<Summary> summary = logits.summary(row);
    const auto whole = [&] { return Row{logits.row(row), logits.n_vocab()}; };
    if (!(summary ? summary->is_sound() : whole().is_sound())) {
        throw Error(QN_MODEL_FILE_ERROR, "The model's logits are NaN or infinite. ",
                    "`qwen3next-ggml gguf check --deep` finds damaged weights.");
    }
    const Rule rule{adjustments_, top_k_, top_p_, min_p_, draw(0)};
    const std::optional<int32_t> certain = summary ? summary->choose(rule) : std::nullopt;
    const int32_t token = certain ? *certain : whole().choose(rule);
    if (n_logprobs_ >= 0) record_logprobs(logits, row, summary, token);
    adjustments_.accept(token);
    ++n_sampled_;
    return token;
}

void Sampler::record_logprobs(Logits& logits, int row, const std::optional<Summary>& summary,
                              int32_t token) {
    const int count = std::min(n_logprobs_, logits.n_vocab());
    std::vector<Candidate> best;
    float normaliser;
    if (summary && summary->count >= count) {
        best.assign(summary->candidates, summary->candidates + summary->count);
        std::sort(best.begin(), best.end(), is_better);
        normaliser = summary->log_normaliser();
    } else {
        const Row whole{logits.row(row), logits.n_vocab()};
        best = whole.best(std::max(count, 1));
        std::sort(best.begin(), best.end(), is_better);
        normaliser = whole.log_normaliser(best[0].logit);
    }
    const auto chosen = std::find_if(best.begin(), best.end(),
                                     [&](const Candidate& c) { return c.token == token; });
    const float logit = chosen != best.end() ? chosen->logit : logits.at(row, token);
    std::vector<qn_token_value> values{{token, logit - normaliser}};
    for (int i = 0; i < count && i < int(best.size()) && best[i].logit > -INFINITY; ++i)
        values.push_back({best[i].token, best[i].logit - normaliser});
    logprobs_.push_back(std::move(values));
}

size_t Sampler::take_logprobs(qn_token_value* values) {
    if (logprobs_.empty()) return 0;
    const size_t count = logprobs_.front().size();
    std::copy_n(logprobs_.front().begin(), count, values);
    logprobs_.pop_front();
    return count;
}

}  // namespace qn
