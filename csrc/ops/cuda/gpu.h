// What the host knows of the current GPU. Plain C++: it can be included without CUDA's headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qn::cuda {

// The shared memory that a block can have on every supported GPU.
inline constexpr size_t kPortableSharedBytes = 99 * 1024;

inline constexpr int kMaxGridHeight = 65535;  // and depth

// QWEN3NEXT_CUDA_BASELINE=1 makes any GPU look like a consumer card of compute capability 8.6, so
// that one machine can test both paths.
struct Gpu {
    int n_sms;
    int capability;       // 86 for 8.6
    size_t shared_bytes;  // the most that one block can have
    bool launches_cooperatively;
};

// Makes it this thread's current GPU.
void select_gpu(int ordinal);

const Gpu& current_gpu();

// The grids that this thread has launched so far.
uint64_t launch_count();

}  // namespace qn::cuda
