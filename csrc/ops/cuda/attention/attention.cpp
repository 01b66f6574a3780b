// Chooses the attention kernel, and into how many splits it cuts the context.
#include <algorithm>

#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/gpu.h"
#include "state/layer_state.h"

namespace qn::cuda {
namespace {

int decode_splits(const AttentionArgs& args) {
    // One block gets through this many keys sooner than a second kernel could merge.
    if (args.n_kv <= kKvBucket) return 1;
    const Gpu& gpu = current_gpu();
    const int blocks_per_sm = gpu.shared_bytes > kPortableSharedBytes ? 2 : 1;
    const int n_blocks = args.n_seqs * args.heads.n_kv * ceil_div(args.group(), kDecodeHeads);
    return std::clamp(blocks_per_sm * gpu.n_sms / n_blocks, 1, args.n_kv / kDecodeKeys);
}

// A multiprocessor runs one block at a time, so the aim is to leave few idle in the last wave.
int prefill_splits(const AttentionArgs& args) {
    constexpr int kBlockCost = 256, kMergeCost = 256;  // as numbers of keys
    constexpr int kMaxWaves = 4;                       // bounds the workspace
    const int n_sms = current_gpu().n_sms;
    const int n_blocks = args.heads.n_kv * ceil_div(args.n_tokens * args.group(), kPrefillRows);
    const int n_keys = args.n_kv - args.n_tokens / 2;
    const auto cost = [&](int splits) {
        return ceil_div(n_blocks * splits, n_sms) * (n_keys / splits + kBlockCost) +
               (splits > 1 ? kMergeCost : 0);
    };
    int best = 1;
    for (int splits = 2; n_blocks * splits <= kMaxWaves * n_sms; ++splits) {
        if (cost(splits) < cost(best)) best = splits;
    }
    return best;
}

// The workspace holds the expanded caches, then the splits' outputs, then their sums.
struct Plan {
    bool is_decode;
    int n_splits;
    int64_t row_bytes;
    size_t expanded_bytes, n_partial_rows;

    explicit Plan(const AttentionArgs& args)
        : is_decode(args.n_tokens == 1),
          n_splits(is_decode ? decode_splits(args) : prefill_splits(args)),
          row_bytes(2 * args.heads.n_kv * args.heads.dim),
          expanded_bytes(is_decode ? 0
                                   : args.n_kv * row_bytes * (args.keys.is_q8 + args.values.is_q8)),
          n_partial_rows(n_splits > 1 ? n_splits * args.n_rows() : 0) {}
};

// Every block of a prefill reads the cache, so decoding it once is cheaper than decoding in each.
void prefill(AttentionArgs args, const Plan& plan, const Splits& splits, char* workspace,
             void* stream) {
    for (CacheRows* rows : {&args.keys, &args.values}) {
        if (!rows->is_q8) continue;
        expand_cache(args, *rows, workspace, stream);
        *rows = {workspace, false, plan.row_bytes, 0};
        workspace += args.n_kv * plan.row_bytes;
    }
    const bool has_wgmma = current_gpu().has_wgmma && HopperWidths::has(args.heads.dim);
    (has_wgmma ? attend_prefill_hopper : attend_prefill)(args, splits, stream);
}

}  // namespace

size_t attend_workspace(const AttentionArgs& args) {
    const Plan plan(args);
    return plan.expanded_bytes + plan.n_partial_rows * (args.heads.dim + 1) * sizeof(float);
}

void attend(const AttentionArgs& args, void* workspace, void* stream) {
    const Plan plan(args);
    float* const outputs = static_cast<float*>(workspace) + plan.expanded_bytes / sizeof(float);
    const Splits splits{plan.n_splits, outputs, outputs + plan.n_partial_rows * args.heads.dim};
    if (plan.is_decode) {
        attend_decode(args, splits, stream);
    } else {
        prefill(args, plan, splits, static_cast<char*>(workspace), stream);
    }
    if (splits.count > 1) merge_splits(args, splits, stream);
}

}  // namespace qn::cuda
