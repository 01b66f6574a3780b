// The tokens of one pass over the weights.
//
// Activations are float32 [width, rows] with a row for each token, span after span. Rows are
// contiguous, with any stride; new tensors start on a 32-byte boundary. Only the ops with a state
// see spans.
#pragma once

#include <vector>

#include "state/sequence.h"

namespace qn {

// Consecutive tokens of one sequence.
struct Span {
    const Sequence* sequence;
    int first_row, n_tokens;
    int position;  // of the first token
    // It leaves the delta layers' states alone, and fills their records instead.
    bool is_tentative;

    bool is_short() const { return n_tokens <= kShortSpan; }
    int n_kv() const { return round_up(position + n_tokens, kPageTokens); }
};

// What one launch of a tuned kernel serves: all short spans, or a long one.
struct SpanSet {
    int first_span, n_spans;
    int first_row, n_rows;
    bool is_short;
    bool is_plain;  // every span is one token, and none is tentative
    int n_kv;       // a multiple of kPageTokens above every position

    // In a page table, short spans have a list of pages for each row, and a long span has one.
    int n_lists() const { return is_short ? n_rows : 1; }
    int list_size() const { return n_kv / kPageTokens; }
};

// A graph is built for one step, and serves all with equal sets(). So a tier may look at the spans
// themselves only while the graph runs, or after Builder::bind_spans().
struct Step {
    int n_rows = 0;
    std::vector<Span> spans{};  // by length, the shortest first

    std::vector<SpanSet> sets() const;
};

}  // namespace qn
