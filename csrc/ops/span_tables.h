// The inputs that tell tuned kernels where a step's sequences lie, so that one graph serves any.
#pragma once

#include <vector>

#include "ops/builder.h"

namespace qn {

// All are on the current device.

// int32 [rows]: each token's index in its sequence.
Tensor positions(Builder& b);

// int32 [rows]: PairRows::sources.
Tensor hidden_sources(Builder& b);

// A DeltaSpan for each span.
Tensor delta_spans(Builder& b, int group);

// The pages' addresses, as each SpanSet lays them out, set after set. Those past a sequence's end
// are null.
Tensor page_table(Builder& b, int group);

// Where each set's lists start in that table.
std::vector<int> page_table_offsets(const std::vector<SpanSet>& sets);

}  // namespace qn
