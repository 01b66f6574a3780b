// The emulator's twin of csrc/ops/cuda/barrier.cuh. Copies land as early as they could, which
// exposes a buffer that is handed back too soon.
#pragma once

#include "ops/cuda/common.cuh"

namespace qn::cuda {

class Barrier {
public:
    void init(int n_arrivals) { bytes_ = 0, n_arrivals_ = n_missing_ = n_arrivals, phase_ = 0; }
    void arrive() { arrive_expecting(0); }
    void arrive_expecting(int bytes) { --n_missing_, land(-bytes); }
    void arrive_after_copies() { cp_async_commit(), cp_async_wait(), arrive(); }

    void arrive_and_wait() {
        const unsigned phase = phase_;
        arrive(), wait(phase);
    }

    void arrive_for(int n_arrivals) {
        if (n_arrivals < 1 || n_arrivals >= int(n_missing_))
            emulator::fail("too many arrive at once");
        n_missing_ -= n_arrivals;
    }

    bool has_ended(unsigned phase) const { return phase_ % 2u != phase % 2; }
    void poll(unsigned phase) { wait(phase); }
    void wait(unsigned phase) {
        emulator::wait_until([&] { return has_ended(phase); });
    }

    void land(int bytes) {
        if (n_arrivals_ > 1024) emulator::fail("barrier was never initialised");  // still poisoned
        if ((bytes_ -= bytes) == 0 && n_missing_ == 0) ++phase_, n_missing_ = n_arrivals_;
    }

private:
    int bytes_;
    unsigned n_arrivals_ : 11, n_missing_ : 11, phase_ : 1;
};

inline constexpr bool kHasCopyEngine = true;
inline void publish_to_copy_engine() {}

inline void copy_bytes(void* shared, const void* global, int bytes, Barrier& barrier) {
    for (int i = 0; i < bytes; i += 16) {
        at<uint4>(static_cast<char*>(shared) + i) = at<uint4>(static_cast<const char*>(global) + i);
    }
    barrier.land(bytes);
}

inline void prefetch_bytes(const void*, int) {}

}  // namespace qn::cuda
