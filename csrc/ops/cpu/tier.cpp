#include "ops/cpu/tier.h"

namespace qn::cpu {

const char* CpuTier::name() const { return "scalar"; }

}  // namespace qn::cpu
