#include "sampling/adjustments.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "base/error.h"

namespace qn {
namespace {

constexpr int kMaxWindow = 1 << 24;

}  // namespace

Adjustments::Adjustments(const qn_sampler_options& options)
    : repeat_(options.repeat_penalty),
      frequency_(options.frequency_penalty),
      presence_(options.presence_penalty) {
    require(options.penalty_last_n >= 0 && options.penalty_last_n <= kMaxWindow,
            "penalty_last_n must be from 0 to ", kMaxWindow, '.');
    require(repeat_ >= 1e-6f && repeat_ <= 1e6f, "repeat_penalty must be from 1e-6 to 1e6.");
    require(std::abs(frequency_) <= 1e6f && std::abs(presence_) <= 1e6f,
            "frequency_penalty and presence_penalty must be from -1e6 to 1e6.");
    const bool penalises = repeat_ != 1 || frequency_ != 0 || presence_ != 0;
    window_size_ = penalises ? options.penalty_last_n : 0;
    can_raise_ = window_size_ > 0 && (repeat_ < 1 || frequency_ < 0 || presence_ < 0);

    for (int i = 0; i < options.n_biases; ++i) {
        const auto [token, bias] = options.biases[i];
        require(token >= 0 && bias < INFINITY, "logit_bias takes token ids, and numbers or -inf.");
        if (bias != 0) entries_[token].bias = bias;
        can_raise_ |= bias > 0;
    }
    n_biases_ = entries_.size();
}

void Adjustments::accept(int32_t token) {
    if (window_size_ == 0) return;
    window_.push_back(token);
    ++entries_[token].count;
    if (window_.size() <= window_size_) return;
    const auto oldest = entries_.find(window_.front());
    window_.pop_front();
    if (--oldest->second.count == 0 && oldest->second.bias == 0) entries_.erase(oldest);
}

float Adjustments::apply(int32_t token, float logit) const {
    const size_t word = size_t(token) / 32;
    if (!mask_.empty() && (word >= mask_.size() || !(mask_[word] >> token % 32 & 1)))
        return -INFINITY;
    const auto found = entries_.find(token);
    if (found == entries_.end()) return logit;
    const auto [bias, count] = found->second;
    logit += bias;
    if (count > 0) {
        logit = logit <= 0 ? logit * repeat_ : logit / repeat_;
        logit -= float(count) * frequency_ + presence_;
    }
    return std::min(logit, FLT_MAX);
}

}  // namespace qn
