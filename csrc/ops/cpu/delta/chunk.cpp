#include "ops/cpu/delta/chunk.h"

namespace qn::cpu::QN_ISA {
namespace {

constexpr int kVectors = kChunk / kLanes;

// 1 in the lanes whose index, counted from `first`, is below `bound`; else 0.
QN_INLINE Floats ones_below(int bound, int first) {
    static constexpr float kEdge[2 * kChunk] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return load(kEdge + kChunk - bound + first);
}

}  // namespace

ChunkKeys::ChunkKeys(Arena& arena, int key_dim)
    : width(round_up(key_dim, kBlock)),
      q(arena.matrix(kChunk, width)),
      k(arena.matrix(kChunk, width)),
      q_by_token(arena.floats(width * kChunk)),
      k_by_token(arena.floats(width * kChunk)) {}

void ChunkKeys::prepare() {
    const Matrix qt = by_token(q_by_token), kt = by_token(k_by_token);
    transpose(q, kChunk, width, qt);
    transpose(k, kChunk, width, kt);
    multiply<kNarrowPanel>(kChunk, kChunk, width, transposed(kt), kt, FromZero{},
                           Into{kk.matrix()});
    multiply<kNarrowPanel>(kChunk, kChunk, width, transposed(qt), kt, FromZero{},
                           Into{qk.matrix()});
}

ChunkValues::ChunkValues(Arena& arena, int value_dim)
    : width(round_up(value_dim, kPanel > kBlock ? kPanel : kBlock)),
      v(arena.matrix(kChunk, width)),
      w(arena.matrix(kChunk, width)),
      u(arena.matrix(kChunk, width)),
      decayed_u(arena.matrix(kChunk, width)),
      o(arena.matrix(kChunk, width)) {}

void ChunkValues::prepare(const ChunkKeys& keys) {
    // Each exponent is summed on its own: a difference of running sums would cancel where slow
    // decay follows fast. The floor changes no exponential, and keeps -inf from meeting a mask.
    Square a;
    Floats exponents[kVectors] = {};
    float total = 0;
    for (int i = 0; i < kChunk; ++i) {
        const float step = g[i] < -1e4f ? -1e4f : g[i];
        e[i] = total += step;
        for (int n = 0, j = 0; n < kVectors; ++n, j += kLanes) {
            exponents[n] = fma(splat(step), ones_below(i, j), exponents[n]);
            const Floats factor = exp(exponents[n]) * ones_below(i + 1, j);
            store(decay.at[i] + j, factor);
            store(attend.at[i] + j, factor * load(keys.qk.at[i] + j));
            store(a.at[i] + j, factor * load(keys.kk.at[i] + j) * splat(beta[i]));
        }
    }
    for (int j = 0; j < kChunk; j += kLanes) store(e + j, exp(load(e + j)));

    // Forward substitution, which stays accurate however alike the keys are.
    for (int i = 0; i < kChunk; ++i) {
        Floats row[kVectors];
        for (int n = 0, j = 0; n < kVectors; ++n, j += kLanes) {
            row[n] = ones_below(i + 1, j) - ones_below(i, j);
        }
        for (int above = 0; above < i; ++above) {
            for (int n = 0, j = 0; n < kVectors; ++n, j += kLanes) {
                row[n] = fnma(splat(a.at[i][above]), load(inverse.at[above] + j), row[n]);
            }
        }
        for (int n = 0, j = 0; n < kVectors; ++n, j += kLanes) {
            store(inverse.at[i] + j, row[n]);
            store(solve.at[i] + j, row[n] * load(beta + j));
        }
    }
}

void ChunkValues::find_w(const ChunkKeys& keys, Matrix state, int column, int count) {
    multiply(kChunk, count, keys.width, transposed(by_token(keys.k_by_token)),
             state.from(0, column), FromZero{},
             [v = v.from(0, column), w = w.from(0, column), e = e](int i, int j, Floats ks) {
                 store(w[i] + j, fnma(splat(e[i]), ks, load(v[i] + j)));
             });
}

void ChunkValues::find_u(int column, int count) {
    multiply(kChunk, count, kChunk, lower(solve.matrix()), w.from(0, column), FromZero{},
             [u = u.from(0, column), decayed = decayed_u.from(0, column), d = d()](int i, int j,
                                                                                   Floats x) {
                 store(u[i] + j, x);
                 store(decayed[i] + j, x * splat(d[i]));
             });
}

void ChunkValues::find_o(const ChunkKeys& keys, Matrix state, int column, int count) {
    const Matrix out = o.from(0, column);
    multiply(kChunk, count, kChunk, lower(attend.matrix()), u.from(0, column), FromZero{},
             Into{out});
    multiply(kChunk, count, keys.width, transposed(by_token(keys.q_by_token)),
             state.from(0, column), FromZero{}, [out, e = e](int i, int j, Floats qs) {
                 store(out[i] + j, fma(splat(e[i]), qs, load(out[i] + j)));
             });
}

void ChunkValues::find_state(const ChunkKeys& keys, Matrix state, Matrix next, int column,
                             int count, Lookahead& ahead) const {
    const auto decayed = [state, factor = e[kChunk - 1]](int i, int j) {
        return load(state[i] + j) * splat(factor);
    };
    const Left left = as_is(by_token(keys.k_by_token));
    const Matrix right = decayed_u;
    for (int j = column; j < column + count; j += kPanel) {
        for (int i = 0; i < keys.width; i += kBlock) {
            ahead.fetch();
            multiply_block(i, j, kChunk, left, right, decayed, Into{next});
        }
    }
}

}  // namespace qn::cpu::QN_ISA
