// Applies a tentative span's record. A row of the transposed state depends on no other, so a few
// of them take all the tokens while they are in the first-level cache.
#include <math.h>

#include "ops/cpu/delta/kernels.h"
#include "ops/cpu/worker.h"

namespace qn::cpu::QN_ISA {
namespace {

template <int kRows>
QN_INLINE void update(Matrix rows, int dim, const float* k, const float* v, float decay,
                      float beta) {
    Floats sums[kRows] = {};
    for (int i = 0; i < dim; i += kLanes) {
        const Floats key = load_first(k + i, dim - i);
        QN_UNROLL
        for (int r = 0; r < kRows; ++r)
            sums[r] = fma(load_first(rows[r] + i, dim - i), key, sums[r]);
    }
    QN_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] = splat(beta * (v[r] - decay * sum_of(sums[r])));
    for (int i = 0; i < dim; i += kLanes) {
        const Floats key = load_first(k + i, dim - i);
        QN_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Floats kept = load_first(rows[r] + i, dim - i) * splat(decay);
            store_first(rows[r] + i, fma(sums[r], key, kept), dim - i);
        }
    }
}

void commit(const DeltaLayout& layout, float* state, const float* record, int n_tokens, int head) {
    constexpr int kRows = 4;
    [[maybe_unused]] const FlushDenormals flush;
    const DeltaHeads& heads = layout.heads;
    const int dim = heads.key_dim;
    const Matrix rows{state + layout.recurrent() + int64_t(head) * dim * heads.value_dim, dim};
    float decays[kShortSpan];
    for (int t = 0; t < n_tokens; ++t)
        decays[t] = expf(record[layout.gs() + t * heads.n_value + head]);

    for (int row = 0; row < heads.value_dim;) {
        const bool is_whole = row + kRows <= heads.value_dim;
        for (int t = 0; t < n_tokens; ++t) {
            const int64_t i = t * heads.n_value + head;
            const float* k =
                record + layout.keys() + (t * heads.n_key + heads.key_head(head)) * dim;
            const float* v = record + layout.values() + i * heads.value_dim + row;
            const float beta = record[layout.betas() + i];
            is_whole ? update<kRows>(rows.from(row, 0), dim, k, v, decays[t], beta)
                     : update<1>(rows.from(row, 0), dim, k, v, decays[t], beta);
        }
        row += is_whole ? kRows : 1;
    }
    if (head == 0)
        std::memcpy(state, record + n_tokens * heads.channels(),
                    layout.conv_size() * sizeof(float));
}

}  // namespace

const CommitKernel commit_kernel = {commit};

}  // namespace qn::cpu::QN_ISA
