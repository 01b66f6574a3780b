#include "runtime/bandwidth.h"

#include <chrono>
#include <cstring>
#include <numeric>

#include "base/buffer.h"
#include "base/parallel.h"

namespace qn {
namespace {

constexpr int kPasses = 6;

template <class Pass>
double best_rate(size_t bytes, const Pass& pass) {
    double best = 0;
    for (int i = 0; i < kPasses; ++i) {
        const auto start = std::chrono::steady_clock::now();
        pass();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        best = std::max(best, double(bytes) / elapsed.count());
    }
    return best;
}

// One load a cache line, in several streams, so that the instruction set does not matter and the
// prefetchers have all the misses in flight that a core allows.
double on_cpu(int n_threads) {
    constexpr size_t kTaskBytes = 4 << 20, kStreams = 4, kLine = 64;
    const size_t n_tasks = n_threads > 4 ? 512 : 128;
    const Buffer buffer(cpu_device(), cpu_device().buffer_type(), n_tasks * kTaskBytes,
                        "measuring bandwidth");
    parallel_for(n_tasks, n_threads, [&](size_t task, int) {
        std::memset(buffer.base() + task * kTaskBytes, 1, kTaskBytes);
    });
    return best_rate(buffer.size(), [&] {
        parallel_for(n_tasks, n_threads, [&](size_t task, int) {
            const volatile char* bytes = buffer.base() + task * kTaskBytes;
            for (size_t at = 0; at < kTaskBytes / kStreams; at += kLine) {
                for (size_t stream = 0; stream < kStreams; ++stream)
                    bytes[stream * (kTaskBytes / kStreams) + at];
            }
        });
    });
}

// A float32 matrix times a vector does next to nothing but read, on every back end.
double on_gpu(const Device& device) {
    constexpr int kWidth = 4096, kRows = 1 << 14, kProducts = 16;
    const ggml_context_ptr ctx = make_context(2 + kProducts, 2 + kProducts);
    ggml_cgraph* graph = ggml_new_graph_custom(ctx.get(), 2 + kProducts, false);
    std::vector<Tensor> tensors{ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, kWidth, kRows),
                                ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, kWidth)};
    for (int i = 0; i < kProducts; ++i) {
        ggml_build_forward_expand(
            graph, tensors.emplace_back(ggml_mul_mat(ctx.get(), tensors[0], tensors[1])));
    }
    const Buffer buffer(device, device.buffer_type(),
                        Buffer::size_for(device.buffer_type(), tensors), "measuring bandwidth");
    ggml_backend_buffer_clear(buffer.get(), 0x3c);
    buffer.place(tensors);
    const ggml_backend_ptr backend(ggml_backend_dev_init(device.handle, nullptr));
    if (!backend) throw Error(QN_DEVICE_ERROR, "Cannot start ", device.name, '.');
    return best_rate(kProducts * ggml_nbytes(tensors[0]), [&] {
        ggml_backend_graph_compute(backend.get(), graph);
        float last;  // an RPC server is only known to have finished when it answers
        ggml_backend_tensor_get(tensors.back(), &last, 0, sizeof last);
    });
}

}  // namespace

double measure_bandwidth(const Device& device, int n_threads) {
    require_count("n_threads", n_threads, GGML_MAX_N_THREADS);
    return device.is_cpu() ? on_cpu(n_threads) : on_gpu(device);
}

}  // namespace qn
