// The forms of the delta rule in stock ops. Each advances one sequence, or one token of several.
#pragma once

#include <array>
#include <functional>

#include "ops/builder.h"
#include "ops/delta_rule.h"

namespace qn::portable {

// A form's result is [value_dim, n, n', tokens] with n n' = n_value, and may have any strides
// between its rows. It depends on the state's update.

// ggml's own op: a loop over the tokens in one kernel. Null where the device lacks it.
Tensor fused_form(Builder& b, const DeltaRule& op);

// One token of one sequence.
Tensor recurrent_form(Builder& b, const DeltaRule& op);

// Collects the chunks' results, [value_dim, n, n', kChunk] each, into [value_dim, n, n', tokens].
// `joined` is null for the first chunk, then what the last call returned.
using ChunkJoiner =
    std::function<Tensor(Builder& b, Tensor joined, Tensor chunk, int index, int n_chunks)>;

// Copies each chunk into its place in one tensor, which all layers share.
Tensor join_in_place(Builder& b, Tensor joined, Tensor chunk, int index, int n_chunks);

inline constexpr int kChunk = 64;

// One sequence, kChunk tokens at a time, in matrix products.
Tensor chunked_form(Builder& b, const DeltaRule& op, const ChunkJoiner& joiner = join_in_place);

// The best form for the device and the length, within what `kernels` allows, for any batch.
Tensor apply_delta_rule(Builder& b, const DeltaRule& op, qn_kernels kernels);

// The same for several ops whose results lie one after the other: `part(i)` makes the i-th, with
// a fresh view for v if there are several.
Tensor apply_in_turn(Builder& b, int n_parts, int64_t n_rows,
                     const std::function<DeltaRule(int)>& part, qn_kernels kernels);

// The op on some of its rows, with their sequence's state.
DeltaRule some_rows(Builder& b, DeltaRule op, int64_t first, int64_t count, Tensor state);

// The backward pass, in chunks.
std::array<Tensor, 5> backward_form(Builder& b, const DeltaRuleBackward& op);

inline size_t max_backward_nodes(int n_tokens) { return 768 + 160 * ceil_div(n_tokens, kChunk); }

// No forward form takes more nodes than this.
inline size_t max_delta_rule_nodes(int n_seqs, int n_tokens) {
    return size_t(n_seqs) * (n_tokens == 1 ? 64 : 192 + 40 * ceil_div(n_tokens, kChunk));
}

// Value heads split into [group, n_key], whichever way the file orders them, so that ggml's
// broadcasting pairs them with their key heads and none has to be repeated.

// [dim n_value, tokens] as [dim, group, n_key, tokens]
Tensor group_rows(Builder& b, Tensor x, const DeltaHeads& heads);

// One sequence's state as [key_dim, value_dim, group, n_key]
Tensor group_state(Builder& b, Tensor state, const DeltaHeads& heads);

// [dim, group, n_key, tokens], back in the file's order of heads
Tensor ungroup_rows(Builder& b, Tensor x, const DeltaHeads& heads);

// Stores the new state, if the op wants that, and returns a view of `result` that waits for that.
Tensor store_state(Builder& b, const DeltaRule& op, Tensor from, Tensor to, Tensor result);

}  // namespace qn::portable
