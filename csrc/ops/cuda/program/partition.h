// Divides a product's rows among a program's blocks, and a block's rows into pieces.
#pragma once

#include <optional>

#include "ops/cuda/program/pass.h"

namespace qn::cuda::program {

// Each returns the product's pass, with all that follows from the shapes of its weights; or
// nothing, if the kernel does not cover them.
std::optional<Pass> partition(const Projection& p, const Resources& resources);
std::optional<Pass> partition(const GatedProjection& p, const Resources& resources);
std::optional<Pass> partition(const ExpertsUp& m, const Resources& resources);
std::optional<Pass> partition(const ExpertsDown& m, const Resources& resources);

}  // namespace qn::cuda::program
