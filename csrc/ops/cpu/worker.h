// A worker runs one task of a kernel. Worker(args, arena) lays out its scratch; run(task) does it.
#pragma once

#include "ops/cpu/matrix.h"

#ifdef QN_CPU_X86
#include <xmmintrin.h>
#endif

namespace qn::cpu::QN_ISA {

// Hands out cache lines of a thread's scratch memory. Without memory it only measures.
class Arena {
public:
    explicit Arena(void* memory = nullptr) : memory_(static_cast<float*>(memory)) {}

    float* floats(int64_t count) {
        float* start = memory_ ? memory_ + used_ : nullptr;
        used_ += round_up<int64_t>(count, 16);
        return start;
    }

    // Rows are an odd number of cache lines apart, so that a column spreads over all cache sets.
    Matrix matrix(int64_t rows, int columns) {
        const int stride = round_up(columns, 16) | 16;
        return {floats(rows * stride), stride};
    }

    size_t bytes() const { return size_t(used_) * sizeof(float); }

private:
    float* memory_;
    int64_t used_ = 0;
};

// Decayed states and softmax weights pass through the denormals, which cost an x86 processor over a
// hundred cycles each. While this object lives, its thread takes them for zero.
class FlushDenormals {
#ifdef QN_CPU_X86
public:
    FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
    ~FlushDenormals() { _mm_setcsr(saved_); }

private:
    const unsigned saved_ = _mm_getcsr();
#endif
};

template <class Worker, class Args>
size_t scratch_bytes_of(const Args& args) {
    Arena arena;
    [[maybe_unused]] const Worker worker(args, arena);
    return arena.bytes();
}

template <class Worker, class Args, class Task>
void run_in(const Args& args, Task task, void* scratch) {
    [[maybe_unused]] const FlushDenormals flush;
    Arena arena(scratch);
    Worker(args, arena).run(task);
}

}  // namespace qn::cpu::QN_ISA
