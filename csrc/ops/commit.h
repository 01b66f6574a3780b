#pragma once

#include "state/layer_state.h"

namespace qn {

// Advances the states of a group's delta layers by the first rows of their records, as many as each
// span has tokens. It needs no weights, and its result means nothing.
struct Commit {
    DeltaLayout layout;
    int group, n_layers;
};

}  // namespace qn
