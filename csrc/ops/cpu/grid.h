// A codebook whose entries are four bytes each, in the forms in which vectors look them up.
#pragma once

#include <cstdint>

namespace qn::cpu {

template <int kEntries>
struct Grid {
    uint32_t entries[kEntries];
    // The same as four indices into `levels`: of bytes 0 and 1 in the low nibbles, and of bytes 2
    // and 3 in the high ones.
    alignas(64) uint16_t packed[kEntries];
    uint8_t levels[16];
};

}  // namespace qn::cpu
