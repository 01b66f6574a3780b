// The launcher of the op Candidates, over raw pointers. Plain C++.
#pragma once

#include "ops/candidates.h"
#include "ops/cuda/rows.h"

namespace qn::cuda {

struct Selection {
    Rows logits;
    int n_vocab;
    const DrawRequest* requests;
    SummaryLayout layout;
    char* y;
};

size_t selection_workspace(const Selection& s);
void launch_selection(const Selection& s, void* workspace, void* stream);

}  // namespace qn::cuda
