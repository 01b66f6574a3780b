#include "ops/cpu/delta/scan.h"

#include <math.h>

namespace qn::cpu::QN_ISA {
namespace {

struct Token {
    const float *q, *k, *v;
    float decay, beta, qk;
    float* o;
};

// One token on kRows rows of the transposed state, from `first` on. Each row comes from memory
// once: the output uses S'^T q = decay S^T q + u (k . q), and so needs only the old state.
template <int kRows>
QN_INLINE void step_rows(Matrix state, int first, int key_dim, const Token token) {
    const Matrix rows = state.from(first, 0);
    const auto across = [key_dim](auto visit) {
        int i = 0;
        for (; i + kLanes <= key_dim; i += kLanes) visit(i, kLanes);
        if (i < key_dim) visit(i, key_dim - i);
    };

    Floats sk[kRows] = {}, sq[kRows] = {}, u[kRows];
    across([&](int i, int n) QN_INLINE_LAMBDA {
        const Floats k = load(token.k + i), q = load(token.q + i);
        QN_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Floats s = load_first(rows[r] + i, n);
            sk[r] = fma(s, k, sk[r]);
            sq[r] = fma(s, q, sq[r]);
        }
    });
    QN_UNROLL
    for (int r = 0; r < kRows; ++r) {
        const float change = token.beta * (token.v[first + r] - token.decay * sum_of(sk[r]));
        token.o[first + r] = token.decay * sum_of(sq[r]) + change * token.qk;
        u[r] = splat(change);
    }
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(rows.data) + 4096;
    across([&](int i, int n) QN_INLINE_LAMBDA {
        for (size_t byte = 0; byte < kRows * sizeof(Floats); byte += 64) {
            prefetch(reinterpret_cast<const void*>(ahead + i * kRows * sizeof(float) + byte));
        }
        const Floats k = load(token.k + i);
        QN_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Floats s = load_first(rows[r] + i, n) * splat(token.decay);
            store_first(rows[r] + i, fma(u[r], k, s), n);
        }
    });
}

}  // namespace

void read_state(const float* from, bool transpose, int rows, int columns, Matrix to,
                int padded_rows) {
    clear(to.data, padded_rows * to.stride);
    if (!from) return;
    if (transpose) return QN_ISA::transpose({const_cast<float*>(from), rows}, columns, rows, to);
    for (int i = 0; i < rows; ++i) copy_padded(from + int64_t(i) * columns, columns, to[i], 0);
}

void write_state(Matrix from, int rows, int columns, float* to, bool transpose) {
    if (!to) return;
    if (transpose) return QN_ISA::transpose(from, rows, columns, {to, rows});
    for (int i = 0; i < rows; ++i) {
        std::memcpy(to + int64_t(i) * columns, from[i], columns * sizeof(float));
    }
}

void pad(ChunkKeys& keys, int n_tokens) {
    for (int t = n_tokens; t < kChunk; ++t) {
        clear(keys.q[t], keys.width);
        clear(keys.k[t], keys.width);
    }
}

void pad(ChunkValues& values, int n_tokens) {
    for (int t = n_tokens; t < kChunk; ++t) {
        clear(values.v[t], values.width);
        values.g[t] = values.beta[t] = 0;
    }
}

Scan::Scan(Arena& arena, const DeltaHeads& heads, int n_tokens)
    : keys(arena, heads.key_dim),
      values(arena, heads.value_dim),
      key_dim_(heads.key_dim),
      value_dim_(heads.value_dim),
      stepwise_(n_tokens <= kShortSpan),
      state_rows_(stepwise_ ? value_dim_ : keys.width),
      states_(arena.matrix(int64_t(heads.group()) * state_rows_,
                           stepwise_ ? keys.width : values.width)) {}

bool Scan::in_place(const StateEnds& ends) const {
    return stepwise_ && ends.transposed && ends.final && ends.initial == ends.final;
}

Matrix Scan::state(int head) const { return states_.from(int64_t(head) * state_rows_, 0); }

void Scan::open(int head, const StateEnds& ends) {
    if (in_place(ends)) return;
    read_state(ends.initial, ends.transposed != stepwise_, stepwise_ ? value_dim_ : key_dim_,
               stepwise_ ? key_dim_ : value_dim_, state(head), state_rows_);
}

void Scan::close(int head, const StateEnds& ends) {
    if (in_place(ends)) return;
    write_state(state(head), stepwise_ ? value_dim_ : key_dim_, stepwise_ ? key_dim_ : value_dim_,
                ends.final, ends.transposed != stepwise_);
}

void Scan::begin_chunk(int n_tokens) {
    n_tokens_ = n_tokens;
    if (stepwise_) return;
    pad(keys, n_tokens);
    keys.prepare();
}

void Scan::advance(int head, const StateEnds& ends, Lookahead& ahead) {
    const Matrix s = in_place(ends) ? Matrix{ends.final, key_dim_} : state(head);
    if (stepwise_) {
        for (int t = 0; t < n_tokens_; ++t) step(s, t);
        return;
    }
    pad(values, n_tokens_);
    values.prepare(keys);
    values.pace(keys, ahead);
    // A panel of the state stays in the first-level cache for all its three products.
    for (int column = 0; column < values.width; column += kPanel) {
        values.find_w(keys, s, column, kPanel);
        values.find_u(column, kPanel);
        values.find_o(keys, s, column, kPanel);
        values.find_state(keys, s, s, column, kPanel, ahead);
    }
}

void Scan::step(Matrix state, int t) {
    const Token token = {keys.q[t],         keys.k[t],      values.v[t],
                         expf(values.g[t]), values.beta[t], dot(keys.q[t], keys.k[t], keys.width),
                         values.o[t]};
    int row = 0;
    for (; row + 4 <= value_dim_; row += 4) step_rows<4>(state, row, key_dim_, token);
    for (; row < value_dim_; ++row) step_rows<1>(state, row, key_dim_, token);
    clear(token.o + value_dim_, values.width - value_dim_);
}

}  // namespace qn::cpu::QN_ISA
