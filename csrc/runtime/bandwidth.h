// The yardstick of decode: how fast a device reads its memory.
#pragma once

#include "base/device.h"

namespace qn {

// Bytes a second, the best of a few passes over a buffer far larger than the caches.
double measure_bandwidth(const Device& device, int n_threads);

}  // namespace qn
