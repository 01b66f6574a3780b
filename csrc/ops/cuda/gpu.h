// What the host knows of the current GPU. Plain C++: it can be included without CUDA's headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qn::cuda {

// The shared memory that a block can have on every supported GPU.
inline constexpr size_t kPortableSharedBytes = 99 * 1024;

inline constexpr int kMaxGridHeight = 65535;  // and depth

// A feature counts only if the GPU has it and this build's code for that GPU uses it. So that one
// machine can test every path, QWEN3NEXT_CUDA_BASELINE=1 leaves only the features of the RTX 30 and
// 40 cards, and QWEN3NEXT_CUDA_BASELINE=rtx50 those of the RTX 50.
struct Gpu {
    int n_sms, l2_bytes;
    double bandwidth;        // of its memory, in bytes a second
    size_t shared_bytes;     // the most that one block can have
    size_t sm_shared_bytes;  // of all blocks on a multiprocessor
    bool has_cooperative_launch;
    bool has_early_launch;  // see wait_for_inputs()
    bool has_bulk_copy;     // copy_bytes()
    bool has_wgmma;         // and all else that *_hopper.cu may use
};

// Makes it this thread's current GPU.
void select_gpu(int ordinal);

const Gpu& current_gpu();

// The architecture for which the code that the current GPU would run was compiled, such as 86; or 0
// if there is none.
int compiled_architecture();

// The grids that this thread has launched so far.
uint64_t launch_count();

}  // namespace qn::cuda
