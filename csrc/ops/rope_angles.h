// How RoPE turns each pair of a head's elements, with the file's scaling applied.
#pragma once

#include <cmath>

#include "model/weights.h"

namespace qn {

// YaRN leaves alone the pairs that turn more often than the first over the trained context, and
// slows fully those that turn less often than the second.
inline constexpr float kYarnFastTurns = 32, kYarnSlowTurns = 1;

struct RopeStretch {
    explicit RopeStretch(const AttentionHeads& heads)
        : magnitude(heads.rope_scaling.attention_factor),
          slowest_(1.0 / heads.rope_scaling.factor) {
        const RopeScaling& scaling = heads.rope_scaling;
        if (!scaling.yarn) return;
        magnitude *= 1 + 0.1f * std::log(scaling.factor);
        const auto pair_that_turns = [&](float n_turns) {
            const float positions_per_radian =
                float(scaling.original_context) / (6.2831853f * n_turns);
            return float(heads.rope_dim / 2) * std::log(positions_per_radian) /
                   std::log(heads.rope_base);
        };
        first_ = std::fmax(std::floor(pair_that_turns(kYarnFastTurns)), 0.f);
        const float last =
            std::fmin(std::ceil(pair_that_turns(kYarnSlowTurns)), float(heads.rope_dim - 1));
        slope_ = 1 / std::fmax(0.001f, last - first_);
    }

    // The factor of a pair's frequency.
    constexpr double operator()(int pair) const {
        const float ramp = (float(pair) - first_) * slope_;
        return ramp <= 0 ? 1 : ramp >= 1 ? slowest_ : 1 + ramp * (slowest_ - 1);
    }

    float magnitude;  // of the turned elements

private:
    double slowest_;
    float first_ = -1, slope_ = 1;
};

}  // namespace qn
