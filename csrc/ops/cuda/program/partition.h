// Divides a product's rows among a program's blocks.
#pragma once

#include <vector>

#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

// Each returns the product's passes, with all that follows from the shapes of its weights; or none,
// if the kernel does not cover them.
std::vector<Pass> partition(const Projection& p);
std::vector<Pass> partition(const ExpertsUp& m);
std::vector<Pass> partition(const ExpertsDown& m);

// The most that any block has.
int count_pieces(const Pass& pass);

}  // namespace qn::cuda::program
