#include "ops/cpu/tier.h"

namespace qn::cpu {

const char* CpuTier::name() const { return isa_name(isa_); }

}  // namespace qn::cpu
