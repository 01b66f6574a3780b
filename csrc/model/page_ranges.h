// The parts of a mapping that a device is given.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/tensor.h"

namespace qn {

struct AddressRange {
    uintptr_t first, end;
};

// The fewest ranges, in order and each starting on a page, that hold these weights and no page
// without one. Metal wires all that it is given, and counts it against the GPU's share of memory,
// so one range over a whole file would pin the experts that were meant to stay with the CPU.
inline std::vector<AddressRange> page_ranges(std::vector<AddressRange> weights, uintptr_t page) {
    std::sort(weights.begin(), weights.end(), [](auto& a, auto& b) { return a.first < b.first; });
    std::vector<AddressRange> ranges;
    for (const AddressRange& weight : weights) {
        const uintptr_t first = weight.first / page * page;
        if (ranges.empty() || first > round_up(ranges.back().end, page)) {
            ranges.push_back({first, weight.end});
        }
        ranges.back().end = std::max(ranges.back().end, weight.end);
    }
    return ranges;
}

}  // namespace qn
