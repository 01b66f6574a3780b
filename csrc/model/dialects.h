// Finds each weight among a file's tensors. Every way of naming, merging and ordering them ends
// here.
#pragma once

#include <ggml-cpp.h>

#include <vector>

#include "model/config.h"
#include "model/recipe.h"

namespace qn {

// Weights that have shapes and types but no memory yet, and how to fill them.
struct Blueprint {
    ggml_context_ptr ctx;
    Weights weights;
    std::vector<Recipe> recipes;  // in the order of use, the projections of one input together
};

Blueprint read_blueprint(const GgufFile& file, const Config& config);

}  // namespace qn
