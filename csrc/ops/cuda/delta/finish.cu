// The net's gated norm, which needs a whole head's output and so cannot be part of the scan.
#include "ops/cuda/delta/chunks.h"
#include "ops/cuda/delta/net.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokens = 4;  // of each thread, for more loads in flight

template <int kDim>
__global__ void __launch_bounds__(kThreads) finish(const DeltaArgs args, const Chunks chunks) {
    const int width = args.heads.value_width(), first = blockIdx.x * kTokens;
    const int64_t seq = blockIdx.z;
    const int wanted = 4 * (blockIdx.y * kThreads + threadIdx.x), column = wanted % width;
    const float4 weight = at<float4>(args.net.norm + column % kDim);
    start_next_grid();
    wait_for_inputs();

    static_assert(kChunkTokens % kTokens == 0);
    const float unit =
        chunks.output_units[((seq * chunks.count + first / kChunkTokens) * width + column) /
                            kWarpColumns];
    uint2 outputs[kTokens];
    float4 z[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
        const int64_t token = seq * args.n_tokens + min(first + i, args.n_tokens - 1);
        outputs[i] = at<uint2>(chunks.values + token * width + column);
        z[i] = at<float4>(args.net.z[token] + column);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
        const float4 y = gated_norm<kDim>(unpack_f16(outputs[i]) * unit, args.scale,
                                          silu(z[i]) * weight, args.net.eps);
        if (wanted < width && first + i < args.n_tokens) {
            at<float4>(args.y + (seq * args.n_tokens + first + i) * width + column) = y;
        }
    }
}

}  // namespace

void finish_chunks(const DeltaArgs& args, const Chunks& chunks, void* stream) {
    const dim3 blocks(ceil_div(args.n_tokens, kTokens),
                      ceil_div(args.heads.value_width(), 4 * kThreads), args.n_seqs);
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        launch(finish<dim()>, {blocks, kThreads}, stream, args, chunks);
    });
}

}  // namespace qn::cuda
