// The tuned tier of the CPU.
#pragma once

#include "ops/tier.h"

namespace qn::cpu {

class CpuTier final : public Tier {
public:
    // The instruction set in use.
    const char* name() const override;
};

}  // namespace qn::cpu
