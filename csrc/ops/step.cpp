#include "ops/step.h"

#include <algorithm>

namespace qn {
namespace {

// Decoding reads true lengths, and only divides its work by this.
int padded_kv(int n_kv) {
    int padded = kPageTokens;
    while (padded < n_kv) padded *= 2;
    return padded;
}

}  // namespace

std::vector<SpanSet> Step::sets() const {
    std::vector<SpanSet> all;
    for (int i = 0; i < int(spans.size()); ++i) {
        const Span& span = spans[i];
        if (all.empty() || !span.is_short())
            all.push_back({i, 0, span.first_row, 0, span.is_short(), true, 0});
        SpanSet& set = all.back();
        ++set.n_spans;
        set.n_rows += span.n_tokens;
        set.is_plain &= span.n_tokens == 1 && !span.is_tentative;
        set.n_kv = std::max(set.n_kv, span.is_short() ? padded_kv(span.n_kv()) : span.n_kv());
    }
    return all;
}

}  // namespace qn
