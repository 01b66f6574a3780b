#include "runtime/cuda/copy.h"

#include "base/tensor.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/ptx.cuh"

namespace qn::cuda {
namespace {

// Handing over to the copy engine and back takes about 10 us, three times a layer in decode. A
// kernel reaches page-locked RAM by itself, and overlaps with its neighbours.
constexpr size_t kMaxKernelBytes = 256 << 10;
constexpr int kThreads = 256;

__global__ void copy_floats(const float* from, int64_t stride, const float* addend, float* to,
                            int width) {
    start_next_grid();
    wait_for_inputs();
    const int i = blockIdx.x * kThreads + threadIdx.x;
    if (i >= width) return;
    const int64_t own = int64_t(blockIdx.y) * width + i;
    const float x = from[blockIdx.y * stride + i];
    to[own] = addend ? x + addend[own] : x;
}

}  // namespace

void copy_rows(const ggml_tensor* from, const ggml_tensor* addend, ggml_tensor* to, bool pinned,
               void* stream) {
    const int width = int(to->ne[0]), n_rows = int(to->ne[1]);
    if (!pinned || ggml_nbytes(to) > kMaxKernelBytes) {
        check(cudaMemcpy2DAsync(to->data, to->nb[1], from->data, from->nb[1], to->nb[1], n_rows,
                                cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
              "copy between devices");
        if (!addend) return;
        from = to;
    }
    launch(copy_floats, {dim3(ceil_div(width, kThreads), n_rows), kThreads}, stream, row(from),
           row_stride(from), addend ? row(addend) : nullptr, row(to), width);
}

}  // namespace qn::cuda
