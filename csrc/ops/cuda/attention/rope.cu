// Q and K norm, RoPE and the cache write. A warp takes one head of one token.
#include "ops/cuda/attention/rope.cuh"

#include "ops/cuda/attention/attention.h"
#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

constexpr int kWarps = 4;

template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope(const RopeArgs args, const __grid_constant__ Frequencies frequencies) {
    __shared__ float rows[kWarps][kDim];
    start_next_grid();
    const AttentionHeads& heads = args.heads;
    // Queries, then keys, then values.
    const int index = blockIdx.y * kWarps + warp_index(), token = blockIdx.x;
    if (index >= heads.n_query + 2 * heads.n_kv) return;
    const bool is_query = index < heads.n_query, is_value = index >= heads.n_query + heads.n_kv;
    const int kv_head = index - heads.n_query - (is_value ? heads.n_kv : 0);
    const int position = args.positions[token];
    const float* input = is_query ? args.q_gate[token] + 2 * index * kDim
                                  : (is_value ? args.v : args.k)[token] + kv_head * kDim;
    const auto weights = Head<kDim>::load(is_query ? args.q_norm : args.k_norm);
    const CacheRows cache = is_value ? args.values : args.keys;
    char* const cached =
        cache.page(args.n_tokens == 1 ? token : 0, position) + cache.head(position, kv_head, kDim);
    const Rotation rotation(frequencies, position);

    wait_for_inputs();
    auto head = Head<kDim>::load(input);
    if (!is_value)
        rotation.norm_and_turn(head, weights, is_query ? args.q_eps : args.k_eps,
                               rows[warp_index()]);
    if (is_query) return head.store(args.y + (int64_t(token) * heads.n_query + index) * kDim);
    cache.is_q8 ? head.store_q8(cached) : head.store_f16(cached);
}

}  // namespace

void norm_rope_store(const RopeArgs& args, void* stream) {
    const AttentionHeads& heads = args.heads;
    const dim3 blocks(args.size(), ceil_div(heads.n_query + 2 * heads.n_kv, kWarps));
    AttentionWidths::dispatch(heads.dim, [&](auto dim) {
        launch(rope<dim()>, {blocks, kWarps * kWarp}, stream, args, Frequencies(heads));
    });
}

}  // namespace qn::cuda
