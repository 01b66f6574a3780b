// Where one layer's memory lies within any sequence's. Ops update it in place.
#pragma once

#include <cstddef>

#include "model/weights.h"

namespace qn {

inline constexpr int kPageTokens = 256;

// Spans of up to this many tokens take the kernels of decoding, and may be tentative.
inline constexpr int kShortSpan = 8;

// A delta layer's float32 arrays. Offsets and sizes count floats.
struct DeltaLayout {
    DeltaHeads heads;
    int n_taps;

    // ---- The state ----
    // [n_taps - 1][channels]: the conv's last inputs, oldest first
    constexpr int64_t conv_size() const { return int64_t(n_taps - 1) * heads.channels(); }
    // [n_value][value_dim][key_dim]: S transposed, as ggml keeps it
    constexpr int64_t recurrent() const { return aligned(conv_size()); }
    constexpr int64_t recurrent_size() const {
        return int64_t(heads.key_dim) * heads.value_width();
    }
    constexpr int64_t state_size() const { return recurrent() + aligned(recurrent_size()); }

    // ---- The record of a tentative span: all that a commit needs ----
    // It starts with the conv's state followed by the span's inputs: [n_taps - 1 +
    // tokens][channels]. Then come the rule's operands, each [tokens][width].
    constexpr int64_t keys() const { return aligned(conv_size() + kShortSpan * heads.channels()); }
    constexpr int64_t values() const { return keys() + aligned(kShortSpan * heads.key_width()); }
    constexpr int64_t gs() const { return values() + aligned(kShortSpan * heads.value_width()); }
    constexpr int64_t betas() const { return gs() + aligned(kShortSpan * heads.n_value); }
    constexpr int64_t record_size() const { return betas() + aligned(kShortSpan * heads.n_value); }

private:
    static constexpr int64_t aligned(int64_t n_floats) { return round_up<int64_t>(n_floats, 64); }
};

// The delta layers of one device form a group, whose states lie one after the other, as do their
// records.
struct DeltaState {
    DeltaLayout layout;
    int group, index;

    constexpr int64_t state() const { return index * layout.state_size(); }
    constexpr int64_t record() const { return index * layout.record_size(); }
};

// A span as a delta layer's tuned kernels see it, with its group's memory.
struct DeltaSpan {
    float* states;
    float* records;  // null unless it is tentative
    int first_row, n_tokens;
};

// A layer's keys or its values: F16 or Q8_0 rows of dim n_kv elements. Rows past a sequence's
// length hold finite leftovers.
struct KvRows {
    ggml_type type;
    int64_t row_bytes;
    int64_t bytes_before;  // of each token, in the earlier parts of a page

    // Of the first row, in a page of so many tokens.
    constexpr int64_t offset(int64_t capacity = kPageTokens) const {
        return capacity * bytes_before;
    }
};

// The attention layers that share pages form a group. Tuned kernels read pages of kPageTokens.
// Stock flash attention needs contiguous rows, so there a layer has one page, an extent, which
// grows.
struct KvCache {
    int group;
    bool is_paged;
    KvRows k, v;
};

}  // namespace qn
