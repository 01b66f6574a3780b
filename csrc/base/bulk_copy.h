#pragma once

#include <cstddef>

namespace qn {

// memcpy() for megabytes that come from RAM and that only a device will read.
void copy_past_cache(char* to, const char* from, size_t size);

}  // namespace qn
