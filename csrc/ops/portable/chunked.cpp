// The chunked delta rule. With entry state S, rows as tokens, G = cumsum(g), and
// D[i,j] = exp(g[j+1] + ... + g[i]) for i >= j, else 0:
//
//   U = (I + strictly_lower(beta (K K^T) D))^-1 beta (V - exp(G) (K S))
//   O = exp(G) (Q S) + ((Q K^T) D) U
//   S = exp(G[last]) S + K^T (D[last] U)
//
// What does not depend on S is computed for all chunks at once. A matrix M[i,j] has j as ggml's
// dimension 0, so product(A, B) is B A^T.

#include "ops/portable/delta_forms.h"
#include "ops/portable/nodes.h"

namespace qn::portable {
namespace {

constexpr int C = kChunk;

// Far beyond where exp() reaches zero, and it keeps minus infinity from meeting a mask's zeros.
constexpr float kFastestDecay = -1e4f;

// A constant [C, C, count] with 1 where keep(i, j) holds, else 0.
template <class Keep>
Tensor mask(Builder& b, const std::string& name, int64_t count, Keep keep) {
    return b.once(join(name, count), [&] {
        return b.input(GGML_TYPE_F32, {C, C, count}, [=](const int32_t*, void* data) {
            auto* out = static_cast<float*>(data);
            for (int64_t at = 0; at < count * C * C; ++at) out[at] = keep(at / C % C, at % C);
        });
    });
}

Tensor lower(Builder& b) {
    return mask(b, "lower", 1, [](int i, int j) { return i >= j; });
}
Tensor strictly_lower(Builder& b) {
    return mask(b, "strict", 1, [](int i, int j) { return i > j; });
}
Tensor identity(Builder& b) {
    return mask(b, "identity", 1, [](int i, int j) { return i == j; });
}

Tensor transposed(Builder& b, Tensor x) { return ggml_cont(b.ctx(), ggml_transpose(b.ctx(), x)); }

// Along rows of C.
Tensor cumulative_sum(Builder& b, Tensor x) {
    Tensor sums = ggml_cumsum(b.ctx(), x);
    return b.supports(sums) ? sums : product(b, lower(b), x);
}

// (I + a)^-1 diag(beta), for strictly lower `a`. `eye` has a's shape. Neither way takes powers of
// `a`, which blow up on the similar keys of repeated tokens.
Tensor solve(Builder& b, Tensor a, Tensor eye, Tensor beta) {
    ggml_context* ctx = b.ctx();
    Tensor inverse = ggml_solve_tri(ctx, ggml_add(ctx, a, identity(b)), ggml_mul(ctx, eye, beta),
                                    /*left=*/true, /*lower=*/true, /*uni=*/false);
    if (b.supports(inverse)) return inverse;

    // Blocked substitution: two inverted blocks X, Y on the diagonal, with B of `a` between them,
    // make one of twice the size, whose corner is -Y B X.
    inverse = eye;
    for (int size = 1; size < C; size *= 2) {
        const auto is_corner = [size](int i, int j) {
            return i / size % 2 == 1 && j / size == i / size - 1;
        };
        Tensor corners = ggml_mul(ctx, a, mask(b, join("corners of ", size, 'x'), 1, is_corner));
        Tensor bx_transposed = product(b, corners, transposed(b, inverse));
        inverse = ggml_sub(ctx, inverse, product(b, bx_transposed, inverse));
    }
    return ggml_mul(ctx, inverse, beta);
}

// Everything that the loop over chunks reads. The last dimension is the chunk.
struct Chunks {
    Tensor q, k;          // [key_dim, C, n_key]; q is scaled
    Tensor k_transposed;  // [C, key_dim, n_key]
    Tensor v_transposed;  // [C, value_dim, n_value]
    Tensor decay;         // [C, 1, n_value]: exp(G)
    Tensor last_decay;    // [C, 1, n_value]: D[last]
    Tensor solver;        // [C, C, n_value]: (I + A)^-1 beta
    Tensor scores;        // [C, C, n_value]: (Q K^T) D
};

Chunks prepare(Builder& b, const DeltaRule& op, int64_t n_chunks) {
    ggml_context* ctx = b.ctx();
    const DeltaHeads& heads = op.heads;
    const int64_t n_tokens = op.q->ne[1], n_key = heads.n_key, n_value = heads.n_value;

    // Padding has beta = 0 and g = 0, so it leaves the state alone.
    const auto in_chunks = [&](Tensor x, int64_t n_heads, std::array<int, 4> order) {
        x = reshape(b, x, {ggml_nelements(x) / n_tokens, n_tokens});
        if (n_tokens % C != 0) x = ggml_pad(ctx, x, 0, int(n_chunks * C - n_tokens), 0, 0);
        x = reshape(b, x, {x->ne[0] / n_heads, n_heads, C, n_chunks});
        return ggml_cont(ctx, axes(b, x, order));
    };
    const auto keys = [&](Tensor x) { return in_chunks(x, n_key, {0, 2, 1, 3}); };
    const auto values = [&](Tensor x) {
        return in_chunks(group_rows(b, x, heads), n_value, {2, 0, 1, 3});
    };
    // A key head's matrix times each of its value heads', element by element.
    const auto times_shared = [&](Tensor each, Tensor shared) {
        Tensor result = ggml_mul(ctx, reshape(b, each, {C, C, heads.group(), n_key * n_chunks}),
                                 reshape(b, shared, {C, C, 1, n_key * n_chunks}));
        return reshape(b, result, {C, C, n_value, n_chunks});
    };

    Chunks c{};
    c.q = ggml_scale(ctx, keys(op.q), op.scale);
    c.k = keys(op.k);
    c.k_transposed = transposed(b, c.k);
    c.v_transposed = values(op.v);
    Tensor beta = values(op.beta);
    Tensor g = ggml_clamp(ctx, values(op.g), kFastestDecay, -kFastestDecay);
    c.decay = ggml_exp(ctx, cumulative_sum(b, g));

    // Each exponent is summed directly: G[i] - G[j] would cancel after a fast decay.
    Tensor later = mask(b, "later", n_value * n_chunks, [](int i, int j) { return j > i; });
    Tensor exponents =
        cumulative_sum(b, ggml_mul(ctx, reshape(b, later, {C, C, n_value, n_chunks}), g));
    Tensor d = ggml_mul(ctx, ggml_exp(ctx, transposed(b, exponents)), lower(b));
    c.last_decay = ggml_cont(
        ctx, view(b, d, {C, 1, n_value, n_chunks}, {1, C, C * C, C * C * n_value}, C * (C - 1)));

    Tensor a = times_shared(d, ggml_mul(ctx, product(b, c.k, c.k), strictly_lower(b)));
    a = ggml_mul(ctx, a, reshape(b, beta, {1, C, n_value, n_chunks}));
    c.solver = b.emit(solve(b, a, ggml_mul(ctx, d, identity(b)), beta));
    c.scores = b.emit(times_shared(d, product(b, c.k, c.q)));
    return c;
}

}  // namespace

Tensor join_in_place(Builder& b, Tensor joined, Tensor chunk, int index, int n_chunks) {
    const int64_t dim = chunk->ne[0], n = chunk->ne[1], width = ggml_nelements(chunk) / C;
    Tensor all = b.once("chunks", [&] { return b.scratch(GGML_TYPE_F32, {width, C * n_chunks}); });
    const auto tokens = [&](int first, int count) {
        return view(b, all, {dim, n, chunk->ne[2], count}, {1, dim, dim * n, width}, first * width);
    };
    // The first write needs no tie: it depends on the last layer's result, and so on its reads.
    Tensor written = b.emit(ggml_cpy(b.ctx(), chunk, after(joined, tokens(index * C, C))));
    return after(written, tokens(0, (index + 1) * C));
}

Tensor chunked_form(Builder& b, const DeltaRule& op, const ChunkJoiner& joiner) {
    ggml_context* ctx = b.ctx();
    const DeltaHeads& heads = op.heads;
    const int n_tokens = int(op.q->ne[1]), n_chunks = ceil_div(n_tokens, C);
    const Chunks c = prepare(b, op, n_chunks);

    // U and O are transposed, like the state, so that every product sums over dimension 0.
    Tensor stored = group_state(b, op.state, heads);
    Tensor state = reshape(b, stored, {heads.key_dim, heads.value_dim, heads.n_value});
    Tensor y = nullptr;
    for (int i = 0; i < n_chunks; ++i) {
        const auto at = [&](Tensor x) {
            return ggml_view_3d(ctx, x, x->ne[0], x->ne[1], x->ne[2], x->nb[1], x->nb[2],
                                i * x->nb[3]);
        };
        Tensor decay = at(c.decay);
        const auto recall = [&](Tensor keys) {
            return ggml_mul(ctx, product(b, at(keys), state), decay);
        };

        Tensor u = product(b, at(c.solver), ggml_sub(ctx, at(c.v_transposed), recall(c.k)));
        Tensor o = ggml_add(ctx, recall(c.q), product(b, at(c.scores), u));
        o = axes(b, reshape(b, o, {C, heads.value_dim, heads.group(), heads.n_key}), {1, 2, 3, 0});
        y = joiner(b, y, ungroup_rows(b, o, heads), i, n_chunks);

        Tensor whole_decay =
            view(b, decay, {1, 1, heads.n_value}, {1, C, C, C * heads.n_value}, C - 1);
        state = ggml_add(ctx, ggml_mul(ctx, state, dense(b, whole_decay)),
                         product(b, at(c.k_transposed), ggml_mul(ctx, u, at(c.last_decay))));
    }
    y = ggml_view_4d(ctx, y, y->ne[0], y->ne[1], y->ne[2], n_tokens, y->nb[1], y->nb[2], y->nb[3],
                     0);
    return store_state(b, state, stored, y);
}

}  // namespace qn::portable
