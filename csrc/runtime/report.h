// Describes an engine's last step, as qn_report() documents it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/engine.h"

namespace qn {

std::string report(const Engine& engine, const std::vector<int32_t>& positions,
                   const std::function<size_t(const Device&)>& state_bytes);

}  // namespace qn
