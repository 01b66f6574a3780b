#pragma once

#include <math.h>

#include <vector>

#include "base/tensor.h"

#ifdef __CUDACC__
#define QN_EVERYWHERE __host__ __device__
#else
#define QN_EVERYWHERE
#endif

namespace qn {

struct Candidate {
    int32_t token;
    float logit;
};

// ---- Randomness ----
// A draw takes the token with the best score, logit / temperature + gumbel(uniform(key, token)).
// That samples their softmax, in any order and on any device, with no sum and no sort.

// SplitMix64's output for the `index`-th state after `key`.
QN_EVERYWHERE inline uint64_t random_bits(uint64_t key, uint64_t index) {
    uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// In (0, 1). The small values win, and floats resolve those finely.
QN_EVERYWHERE inline float uniform_of(uint64_t key, int32_t token) {
    return (float(uint32_t(random_bits(key, uint64_t(token)) >> 32)) + 0.5f) * 0x1.fffffep-33f;
}

QN_EVERYWHERE inline float gumbel(float uniform) { return -logf(-log1pf(-uniform)); }

// ---- A row's summary ----

struct DrawRequest {
    uint64_t key = 0;
    float coldness = 0;  // 1 / temperature; 0 if the row's tail needs no bins
    int32_t unused = 0;

    bool operator==(const DrawRequest& other) const {
        return key == other.key && coldness == other.coldness;
    }
};

// A row's candidates follow it.
struct RowHeader {
    float max;
    float mass;       // sum of exp(logit - max); not a positive number if a logit is NaN or +inf
    float floor;      // the worst candidate's logit
    float bin_width;  // only if the row has bins
};

// The tokens that are no candidates are a row's tail. Its bin b holds those from b to b + 1 widths
// below the floor, and the last also all below that. Integers add up alike in any order.
struct TailBin {
    static constexpr int kPerRow = 512;
    static constexpr int kMassBits = 40;
    static constexpr float kMassUnit = 0x1p-16f;

    // Their number, above kMassBits of the sum of exp(logit - the bin's top) in kMassUnits.
    unsigned long long tally;
    // The bits of their best score, counted from the floor and in the order of sort keys, above the
    // complement of its token.
    unsigned long long best;
};

// What a sampler needs of each row: its `count` largest logits in any order (among equals the lower
// token wins), its normaliser and, if its request asks, the bins of its tail.
//   logits [n_vocab, rows]   count <= n_vocab   y int32, as SummaryLayout says
// It saves copying whole rows from a GPU, and has no portable form: where no tier takes it, the
// sampler gets the rows.
struct Candidates {
    static constexpr int kMaxCount = 1024;

    Tensor logits;
    const std::vector<DrawRequest>* requests;  // one for each row, whenever the graph runs
    int count;
};

// In bytes. Bins come last, as most steps fetch none.
struct SummaryLayout {
    int n_rows, count;

    constexpr size_t header(int row) const {
        return row * (sizeof(RowHeader) + count * sizeof(Candidate));
    }
    constexpr size_t candidates(int row) const { return header(row) + sizeof(RowHeader); }
    constexpr size_t bins(int row) const {
        return header(n_rows) + row * TailBin::kPerRow * sizeof(TailBin);
    }
    constexpr size_t size() const { return bins(n_rows); }
};

}  // namespace qn
