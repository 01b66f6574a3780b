// A codebook whose entries are four or eight weights, in the forms in which vectors look them up.
#pragma once

#include <cstdint>

namespace qn::cpu {

template <int kEntries, int kWeights = 4>
struct Grid {
    // A byte for each of four weights. Of eight, an index into `levels` for each, below 4: the
    // first four weights' in the low nibbles.
    uint32_t entries[kEntries];
    // Four weights' indices into `levels`: of bytes 0 and 1 in the low nibbles, and of bytes 2 and
    // 3 in the high ones. Of eight, the entry with its upper half moved 14 bits down.
    alignas(64) uint16_t packed[kEntries];
    // Of eight weights, the levels from 8 on are those that a sign bit selects.
    uint8_t levels[16];
};

}  // namespace qn::cpu
