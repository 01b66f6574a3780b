// Cuts a graph into runs of nodes that one worker can take at a time.
#pragma once

#include <vector>

#include "ops/builder.h"

namespace qn {

struct Segment {
    const Device* device;
    size_t first, end;  // nodes
    // The nodes as a graph of their own, for a ggml back end; null for our kernels and copies on a
    // GPU.
    ggml_cgraph* graph = nullptr;
    ggml_context_ptr ctx{};
};

// The graph must be allocated. Copies to the CPU end a segment, so that it can start on them. With
// `by_phase`, each of ggml's segments stays within a phase.
std::vector<Segment> cut_into_segments(const Builder& builder, bool by_phase);

}  // namespace qn
