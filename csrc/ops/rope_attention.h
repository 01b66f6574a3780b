#pragma once

#include "ops/qk_norm_rope.h"

namespace qn {

// qk_norm_rope and then attention, with the results of both. Where a tier declines it, it becomes
// those two.
struct RopeAttention : QkNormRope {};

}  // namespace qn
