#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

namespace qn::test {

// A kernel's scratch memory, full of NaN so that reading it before writing it shows.
class Scratch {
public:
    explicit Scratch(size_t bytes) : lines_(bytes / sizeof(Line)) {
        for (Line& line : lines_) {
            for (float& x : line.floats) x = NAN;
        }
    }

    float* data() { return reinterpret_cast<float*>(lines_.data()); }

private:
    struct alignas(64) Line {
        float floats[16];
    };
    std::vector<Line> lines_;
};

}  // namespace qn::test
