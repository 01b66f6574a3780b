// The kernels that attend() chooses from.
#pragma once

#include "ops/cuda/attention/attention.h"

namespace qn::cuda {

// Blocks that share out a context leave partial results for merge_splits. With one split they write
// y themselves.
struct Splits {
    int count;
    float* outputs;   // [split][query row][dim], each normalised over its own keys
    float* log_sums;  // [split][query row]: log2 of the softmax's denominator, or -inf without keys
};

// What a block takes at a time.
inline constexpr int kDecodeHeads = 8, kDecodeKeys = 64;
inline constexpr int kPrefillRows = 128;

void attend_decode(const AttentionArgs& args, const Splits& splits, void* stream);

// These two read F16 caches only. The second is for compute capability 9.0 alone.
void attend_prefill(const AttentionArgs& args, const Splits& splits, void* stream);
using HopperWidths = HeadWidths<128, 256>;
void attend_prefill_hopper(const AttentionArgs& args, const Splits& splits, void* stream);

void merge_splits(const AttentionArgs& args, const Splits& splits, void* stream);

// Copies the Q8_0 rows that a prefill reads into dense F16 rows.
void expand_cache(const AttentionArgs& args, const CacheRows& from, char* to, void* stream);

}  // namespace qn::cuda
