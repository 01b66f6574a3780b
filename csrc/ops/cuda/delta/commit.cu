// Applies the records of tentative spans: one launch for all heads of all layers.
#include "ops/cuda/delta/token.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

template <int kDim>
struct Shared {
    alignas(16) float qk[kShortSpan][2][kDim], v[kShortSpan][kDim];
    Gates gates[kShortSpan];
};

template <int kDim>
__global__ void __launch_bounds__(2 * kDim, 2)
    commit(const DeltaLayout layout, const DeltaSpan* spans) {
    Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
    const DeltaHeads& heads = layout.heads;
    const DeltaState layer{layout, 0, int(blockIdx.y)};
    const DeltaSpan span = spans[blockIdx.z];
    const int head = blockIdx.x, half = threadIdx.x / kDim, element = threadIdx.x % kDim;
    float* const conv_state = span.states + layer.state();
    const float* const record = span.records + layer.record();
    wait_for_inputs();
    StateRows<kDim, 4> state(conv_state + layout.recurrent() + head * kDim * kDim,
                             int(threadIdx.x));

    for (int t = half; t < span.n_tokens; t += 2) {
        const int i = t * heads.n_value + head;
        shared.qk[t][1][element] =
            record[layout.keys() + (t * heads.n_key + heads.key_head(head)) * kDim + element];
        shared.qk[t][0][element] = 0;
        shared.v[t][element] = record[layout.values() + i * kDim + element];
        if (element == 0) shared.gates[t] = {record[layout.gs() + i], record[layout.betas() + i]};
    }
    for (int i = head * 2 * kDim + threadIdx.x; i < layout.conv_size();
         i += heads.n_value * 2 * kDim)
        conv_state[i] = record[span.n_tokens * heads.channels() + i];
    __syncthreads();

    const DeltaArgs rule{};  // the keys have unit length already
#pragma unroll 1
    for (int t = 0; t < span.n_tokens; ++t) {
        state.update(rule, shared.qk[t], shared.v[t], shared.gates[t], [](int, float) {});
        state.advance();
    }
    state.write();
}

}  // namespace

void delta_commit(const DeltaLayout& layout, int n_layers, const DeltaSpan* spans, int n_spans,
                  void* stream) {
    DeltaWidths::dispatch(layout.heads.key_dim, [&](auto dim) {
        const Grid grid{dim3(layout.heads.n_value, n_layers, n_spans), 2 * dim(),
                        sizeof(Shared<dim()>)};
        launch(commit<dim()>, grid, stream, layout, spans);
    });
}

}  // namespace qn::cuda
