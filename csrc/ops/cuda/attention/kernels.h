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

// F16 rows [n_kv][dim heads] of keys and of values, or null for rows that are read from their
// pages.
struct GatheredRows {
    const char *keys, *values;
};

// These two read F16 rows only. The second needs wgmma, and gathered rows for its tensor maps.
void attend_prefill(const AttentionArgs& args, GatheredRows rows, const Splits& splits,
                    void* stream);
using HopperWidths = HeadWidths<128, 256>;
void attend_prefill_hopper(const AttentionArgs& args, GatheredRows rows, const Splits& splits,
                           void* stream);

void merge_splits(const AttentionArgs& args, const Splits& splits, void* stream);

// Copies the rows that a prefill reads into dense F16 rows.
void gather_cache(const AttentionArgs& args, const CacheRows& from, char* to, void* stream);

}  // namespace qn::cuda
