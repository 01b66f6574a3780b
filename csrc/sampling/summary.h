// Sampling from what a device reports of a row.
#pragma once

#include <optional>

#include "sampling/draw.h"

namespace qn {

struct Summary {
    int n_vocab, count;
    RowHeader header;
    const Candidate* candidates;
    DrawRequest request;
    const TailBin* bins;  // if the request asked for them

    // `data` is the result of the op Candidates.
    static Summary of_row(const char* data, const SummaryLayout& layout, int row, int n_vocab,
                          const DrawRequest& request);

    bool is_sound() const { return header.mass > 0; }
    float log_normaliser() const { return header.max + std::log(header.mass); }

    // The token that Row::choose would give, unless the summary leaves room for doubt.
    std::optional<int32_t> choose(const Rule& rule) const;
};

}  // namespace qn
