// Chooses the attention kernel, and into how many splits it cuts the context.
#include <algorithm>

#include "ops/cuda/attention/kernels.h"
#include "ops/cuda/gpu.h"

namespace qn::cuda {
namespace {

int decode_splits(const AttentionArgs& args) {
    // One block gets through this many keys sooner than a second kernel could merge.
    if (args.n_kv <= kPageTokens) return 1;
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

// The workspace holds the gathered rows, then the splits' outputs, then their sums.
//
// Every block of a prefill reads the cache, so decoding Q8_0 once is cheaper than decoding in each.
// Hopper's tiles straddle pages, and its copy engine wants one matrix. A short span would spend
// longer on that copy than on attending.
struct Plan {
    bool is_decode, has_wgmma;
    int n_splits;
    size_t key_bytes, value_bytes, n_partial_rows;

    explicit Plan(const AttentionArgs& args)
        : is_decode(args.n_tokens == 1),
          has_wgmma(current_gpu().has_wgmma && HopperWidths::has(args.heads.dim) &&
                    args.n_tokens > kShortSpan),
          n_splits(is_decode ? decode_splits(args) : prefill_splits(args)),
          key_bytes(gathered_bytes(args, args.keys)),
          value_bytes(gathered_bytes(args, args.values)),
          n_partial_rows(n_splits > 1 ? n_splits * args.n_rows() : 0) {}

    size_t gathered_bytes(const AttentionArgs& args, const CacheRows& rows) const {
        const bool is_gathered = !is_decode && (has_wgmma || rows.is_q8);
        return is_gathered ? size_t(2) * args.n_kv * args.heads.n_kv * args.heads.dim : 0;
    }
};

void prefill(const AttentionArgs& args, const Plan& plan, const Splits& splits, char* workspace,
             void* stream) {
    char* const keys = plan.key_bytes ? workspace : nullptr;
    char* const values = plan.value_bytes ? workspace + plan.key_bytes : nullptr;
    if (keys) gather_cache(args, args.keys, keys, stream);
    if (values) gather_cache(args, args.values, values, stream);
    (plan.has_wgmma ? attend_prefill_hopper : attend_prefill)(args, {keys, values}, splits, stream);
}

}  // namespace

size_t attend_workspace(const AttentionArgs& args) {
    const Plan plan(args);
    return plan.key_bytes + plan.value_bytes +
           plan.n_partial_rows * (args.heads.dim + 1) * sizeof(float);
}

void attend(const AttentionArgs& args, void* workspace, void* stream) {
    const Plan plan(args);
    float* const outputs =
        static_cast<float*>(workspace) + (plan.key_bytes + plan.value_bytes) / sizeof(float);
    const Splits splits{plan.n_splits, outputs, outputs + plan.n_partial_rows * args.heads.dim};
    if (plan.is_decode) {
        attend_decode(args, splits, stream);
    } else {
        prefill(args, plan, splits, static_cast<char*>(workspace), stream);
    }
    if (splits.count > 1) merge_splits(args, splits, stream);
}

}  // namespace qn::cuda
