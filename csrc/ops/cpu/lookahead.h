#pragma once

#include "base/tensor.h"
#include "ops/cpu/simd.h"

namespace qn::cpu::QN_ISA {

// Fetches the next piece of work's memory a few lines at a time, between tiles of arithmetic. All
// at once, the requests would overflow the core's miss buffers and stall it.
class Lookahead {
public:
    void add(const void* first, int64_t row_bytes, int64_t stride_bytes, int rows) {
        if (rows <= 0) return;
        const uintptr_t start = reinterpret_cast<uintptr_t>(first);
        const int lines = int(ceil_div<int64_t>(start % kLine + row_bytes, kLine));
        strips_[n_strips_++] = {start, stride_bytes, lines, rows};
        n_lines_ += lines * rows;
    }

    // Spreads what was added over this many calls of fetch().
    void pace(int calls) { lines_per_call_ = ceil_div(n_lines_, calls); }

    QN_INLINE void fetch() {
        for (int budget = lines_per_call_; budget > 0 && current_ < n_strips_;) {
            Strip& strip = strips_[current_];
            const int end = line_ + budget < strip.lines ? line_ + budget : strip.lines;
            for (int i = line_; i < end; ++i) {
                prefetch_far(reinterpret_cast<const void*>(strip.row + i * kLine));
            }
            budget -= end - line_;
            line_ = end;
            if (end < strip.lines) return;
            line_ = 0;
            strip.row += strip.stride;
            if (--strip.rows == 0) ++current_;
        }
    }

private:
    static constexpr int kLine = 64;

    struct Strip {
        uintptr_t row;
        int64_t stride;
        int lines, rows;
    };

    Strip strips_[5];
    int n_strips_ = 0, n_lines_ = 0, lines_per_call_ = 0;
    int current_ = 0, line_ = 0;
};

}  // namespace qn::cpu::QN_ISA
