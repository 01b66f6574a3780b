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

__global__ void copy_floats(const float* from, int64_t stride, float* to, int width) {
    start_next_grid();
    wait_for_inputs();
    const int i = blockIdx.x * kThreads + threadIdx.x;
    if (i < width) to[blockIdx.y * width + i] = from[blockIdx.y * stride + i];
}

}  // namespace

void copy_rows(const ggml_tensor* from, ggml_tensor* to, bool pinned, void* stream) {
    const int width = int(to->ne[0]), n_rows = int(to->ne[1]);
    if (pinned && ggml_nbytes(to) <= kMaxKernelBytes) {
        const Grid grid{dim3(ceil_div(width, kThreads), n_rows), kThreads};
        launch(copy_floats, grid, stream, row(from), row_stride(from), row(to), width);
        return;
    }
    check(cudaMemcpy2DAsync(to->data, to->nb[1], from->data, from->nb[1], to->nb[1], n_rows,
                            cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
          "copy between devices");
}

}  // namespace qn::cuda
