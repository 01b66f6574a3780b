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

    void drop_prediction_block();
};

// The trunk.
Blueprint read_blueprint(const GgufFile& file, const Config& config);

// Adds the prediction block of `file`, which may be the model's own or a separate one. Throws, and
// adds nothing, if the block cannot be used.
void add_prediction_block(Blueprint& blueprint, const GgufFile& file, const Config& config);

// Whether any tensor belongs to a prediction block, usable or not.
bool has_prediction_tensors(const GgufFile& file, const Config& config);

}  // namespace qn
