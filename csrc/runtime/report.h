// Describes the graph that ran last, as qn_report() documents it.
#pragma once

#include <functional>
#include <string>

#include "runtime/engine.h"

namespace qn {

// `graph` may be null. `other_bytes` is what a device holds besides the engine's.
std::string report(const Engine& engine, const Graph* graph,
                   const std::function<size_t(const Device&)>& other_bytes);

}  // namespace qn
