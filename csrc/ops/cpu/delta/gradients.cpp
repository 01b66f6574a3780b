#include "ops/cpu/delta/gradients.h"

namespace qn::cpu::QN_ISA {
namespace {

// to = a b, or to += a b, where b has a column for each token.
QN_NOINLINE void product(int rows, int depth, Left a, Matrix b, Matrix to, bool add) {
    if (!add) clear(to.data, rows * kChunk);
    multiply<kNarrowPanel>(rows, kChunk, depth, a, by_token(b.data), From{by_token(to.data)},
                           Into{by_token(to.data)});
}

// sums[t] += a[.][t] . b[.][t]
void add_column_dots(Matrix a, Matrix b, int rows, float* sums) {
    for (int t = 0; t < kChunk; t += kLanes) {
        Floats sum = load(sums + t);
        for (int i = 0; i < rows; ++i) sum = fma(load(a[i] + t), load(b[i] + t), sum);
        store(sums + t, sum);
    }
}

}  // namespace

ChunkGradients::ChunkGradients(Arena& arena, int key_width, int value_width)
    : d_o(arena.matrix(kChunk, value_width)),
      d_v(arena.matrix(kChunk, value_width)),
      d_q_by_token(by_token(arena.floats(key_width * kChunk))),
      d_k_by_token(by_token(arena.floats(key_width * kChunk))),
      d_u_(arena.matrix(kChunk, value_width)),
      x_(arena.matrix(kChunk, value_width)),
      d_qs_(arena.matrix(kChunk, value_width)),
      d_ks_(arena.matrix(kChunk, value_width)),
      u_by_token_(by_token(arena.floats(value_width * kChunk))),
      transposed_(by_token(arena.floats(value_width * kChunk))) {}

void ChunkGradients::find(const ChunkKeys& keys, const ChunkValues& values, Matrix state,
                          Matrix d_state, Lookahead& ahead) {
    transpose(values.u, kChunk, values.width, u_by_token_);
    through_solve(keys, values, d_state);
    through_states(keys, values, state, d_state);
    through_squares(keys, values);

    const auto decayed = [d_state, factor = values.e[kChunk - 1]](int i, int j) {
        return load(d_state[i] + j) * splat(factor);
    };
    const Left qt = as_is(by_token(keys.q_by_token)), kt = as_is(by_token(keys.k_by_token));
    values.pace(keys, ahead);
    for (int j = 0; j < values.width; j += kPanel) {
        for (int i = 0; i < keys.width; i += kBlock) {
            ahead.fetch();
            multiply_block(i, j, kChunk, qt, d_qs_, decayed, Into{d_state});
            multiply_block(i, j, kChunk, kt, d_ks_, From{d_state}, Into{d_state});
        }
    }
}

void ChunkGradients::through_solve(const ChunkKeys& keys, const ChunkValues& values,
                                   Matrix d_state) {
    const int width = values.width;
    multiply(kChunk, width, keys.width, transposed(by_token(keys.k_by_token)), d_state, FromZero{},
             Into{d_u_});
    for (int t = 0; t < kChunk; ++t) {
        scale_row(d_u_[t], values.d()[t], d_u_[t], width);
        d_exit_[t] = dot(d_u_[t], values.u[t], width);
    }
    multiply(kChunk, width, kChunk, transposed(values.attend.matrix()), d_o, From{d_u_},
             Into{d_u_});
    multiply(kChunk, width, kChunk, transposed(values.inverse.matrix()), d_u_, FromZero{},
             Into{x_});
    for (int t = 0; t < kChunk; ++t) {
        d_beta[t] = dot(x_[t], values.w[t], width);
        scale_row(x_[t], values.beta[t], d_v[t], width);
        scale_row(d_v[t], -values.e[t], d_ks_[t], width);
        scale_row(d_o[t], values.e[t], d_qs_[t], width);
    }
}

void ChunkGradients::through_states(const ChunkKeys& keys, const ChunkValues& values, Matrix state,
                                    Matrix d_state) {
    const int rows = keys.width, depth = values.width;
    transpose(d_qs_, kChunk, depth, transposed_);
    product(rows, depth, as_is(state), transposed_, d_q_by_token, false);
    transpose(d_ks_, kChunk, depth, transposed_);
    product(rows, depth, as_is(state), transposed_, d_k_by_token, false);

    clear(d_entry_, kChunk);
    add_column_dots(by_token(keys.q_by_token), d_q_by_token, rows, d_entry_);
    add_column_dots(by_token(keys.k_by_token), d_k_by_token, rows, d_entry_);
    float overlap = 0;
    for (int i = 0; i < rows; ++i) overlap += dot(state[i], d_state[i], depth);
    d_entry_[kChunk - 1] += values.e[kChunk - 1] * overlap;

    transpose(values.decayed_u, kChunk, depth, transposed_);
    product(rows, depth, as_is(d_state), transposed_, d_k_by_token, true);
}

void ChunkGradients::through_squares(const ChunkKeys& keys, const ChunkValues& values) {
    Square d_p, x_u;
    product(kChunk, values.width, as_is(d_o), u_by_token_, d_p.matrix(), false);
    product(kChunk, values.width, as_is(x_), u_by_token_, x_u.matrix(), false);

    Square d_qk{}, d_kq{}, d_kk{};
    clear(d_g, kChunk);
    for (int i = 0; i < kChunk; ++i) {
        // Of the logarithms of e[i] and of D[i][0 ... j - 1], which all span token j.
        float spanning = d_entry_[i];
        for (int j = 0; j <= i; ++j) {
            d_g[j] += spanning;
            const float decay = values.decay.at[i][j];
            d_qk.at[i][j] = d_kq.at[j][i] = d_p.at[i][j] * decay;
            if (j == i) break;
            const float d_a = -x_u.at[i][j] * decay, m = values.beta[i] * d_a;
            d_kk.at[i][j] = d_kk.at[j][i] = m;
            d_beta[i] += d_a * keys.kk.at[i][j];
            spanning += d_qk.at[i][j] * keys.qk.at[i][j] + m * keys.kk.at[i][j];
            if (i == kChunk - 1) spanning += d_exit_[j];
        }
    }

    const Left qt = as_is(by_token(keys.q_by_token)), kt = as_is(by_token(keys.k_by_token));
    product(keys.width, kChunk, kt, d_kq.matrix(), d_q_by_token, true);
    product(keys.width, kChunk, qt, d_qk.matrix(), d_k_by_token, true);
    product(keys.width, kChunk, kt, d_kk.matrix(), d_k_by_token, true);
}

}  // namespace qn::cpu::QN_ISA
