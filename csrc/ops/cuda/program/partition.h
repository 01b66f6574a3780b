// Divides a product's rows among a program's blocks.
#pragma once

#include <vector>

#include "ops/cuda/program/stage.h"

namespace qn::cuda::program {

// Each returns the product's stages, with all that follows from the shapes of its weights; or none,
// if the kernel does not cover them.
std::vector<Stage> partition(const Projection& p);
std::vector<Stage> partition(const ExpertsUp& m);
std::vector<Stage> partition(const ExpertsDown& m);

// The most that any block has.
int count_pieces(const Stage& stage);

}  // namespace qn::cuda::program
