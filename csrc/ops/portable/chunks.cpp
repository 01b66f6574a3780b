#include "ops/portable/chunks.h"

namespace qn::portable {
namespace {

constexpr int C = kChunk;

// Far beyond where exp() reaches zero, and it keeps minus infinity from meeting a mask's zeros.
constexpr float kFastestDecay = -1e4f;

// A constant [C, C, count] with 1 where keep(i, j) holds, else 0.
template <class Keep>
Tensor mask(Builder& b, const std::string& name, int64_t count, Keep keep) {
    return b.constant(join(name, count), {C, C, count},
                      [keep](int64_t at) { return float(keep(int(at / C % C), int(at % C))); });
}

Tensor identity(Builder& b) {
    return mask(b, "identity", 1, [](int i, int j) { return i == j; });
}

// Along rows of C.
Tensor cumulative_sum(Builder& b, Tensor x) {
    Tensor sums = ggml_cumsum(b.ctx(), x);
    return b.supports(sums) ? sums : product(b, lower(b), x);
}

// (I + a)^-1, for strictly lower `a`. `eye` has a's shape. Neither way takes powers of
// `a`, which blow up on the similar keys of repeated tokens.
Tensor solve(Builder& b, Tensor a, Tensor eye) {
    ggml_context* ctx = b.ctx();
    Tensor inverse = ggml_solve_tri(ctx, ggml_add(ctx, a, identity(b)), eye,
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
    return inverse;
}

}  // namespace

Tensor lower(Builder& b) {
    return mask(b, "lower", 1, [](int i, int j) { return i >= j; });
}
Tensor strictly_lower(Builder& b) {
    return mask(b, "strict", 1, [](int i, int j) { return i > j; });
}

Tensor transposed(Builder& b, Tensor x) { return ggml_cont(b.ctx(), ggml_transpose(b.ctx(), x)); }

Tensor chunk_of(Builder& b, Tensor x, int index) {
    return ggml_view_3d(b.ctx(), x, x->ne[0], x->ne[1], x->ne[2], x->nb[1], x->nb[2],
                        index * x->nb[3]);
}

// Padding has beta = 0 and g = 0, so it leaves the state alone.
Tensor in_chunks(Builder& b, Tensor x, int64_t n_tokens, int64_t n_heads,
                 std::array<int, 4> order) {
    const int64_t n_chunks = ceil_div<int64_t>(n_tokens, C);
    x = reshape(b, x, {ggml_nelements(x) / n_tokens, n_tokens});
    if (n_tokens % C != 0) x = ggml_pad(b.ctx(), x, 0, int(n_chunks * C - n_tokens), 0, 0);
    x = reshape(b, x, {x->ne[0] / n_heads, n_heads, C, n_chunks});
    return ggml_cont(b.ctx(), axes(b, x, order));
}

Tensor times_shared(Builder& b, Tensor each, Tensor shared) {
    const int64_t n0 = each->ne[0], n1 = each->ne[1], n_shared = shared->ne[2] * shared->ne[3];
    Tensor result =
        ggml_mul(b.ctx(), reshape(b, each, {n0, n1, each->ne[2] / shared->ne[2], n_shared}),
                 reshape(b, shared, {n0, n1, 1, n_shared}));
    return reshape(b, result, {n0, n1, each->ne[2], each->ne[3]});
}

Chunks::Chunks(Builder& b, const DeltaRule& op, Product multiply) {
    ggml_context* ctx = b.ctx();
    const DeltaHeads& heads = op.heads;
    const int64_t n_tokens = op.q->ne[1], n_value = heads.n_value;
    const int64_t n_chunks = ceil_div<int64_t>(n_tokens, C);
    const auto keys = [&](Tensor x) { return in_chunks(b, x, n_tokens, heads.n_key, kRows); };
    const auto values = [&](Tensor x) {
        return in_chunks(b, group_rows(b, x, heads), n_tokens, n_value, kColumns);
    };

    q = ggml_scale(ctx, keys(op.q), op.scale);
    k = keys(op.k);
    k_transposed = transposed(b, k);
    v_transposed = values(op.v);
    beta = values(op.beta);
    Tensor g = ggml_clamp(ctx, values(op.g), kFastestDecay, -kFastestDecay);
    decay = ggml_exp(ctx, cumulative_sum(b, g));
    whole_decay =
        ggml_cont(ctx, view(b, decay, {1, 1, n_value, n_chunks}, {1, C, C, C * n_value}, C - 1));

    // Each exponent is summed directly: G[i] - G[j] would cancel after a fast decay.
    Tensor later = mask(b, "later", n_value * n_chunks, [](int i, int j) { return j > i; });
    Tensor exponents =
        cumulative_sum(b, ggml_mul(ctx, reshape(b, later, {C, C, n_value, n_chunks}), g));
    d = ggml_mul(ctx, ggml_exp(ctx, transposed(b, exponents)), lower(b));
    last_decay = ggml_cont(
        ctx, view(b, d, {C, 1, n_value, n_chunks}, {1, C, C * C, C * C * n_value}, C * (C - 1)));

    kk = ggml_mul(ctx, multiply(b, k, k), strictly_lower(b));
    Tensor a = ggml_mul(ctx, times_shared(b, d, kk), reshape(b, beta, {1, C, n_value, n_chunks}));
    inverse = solve(b, a, ggml_mul(ctx, d, identity(b)));
    solver = b.emit(ggml_mul(ctx, inverse, beta));
    scores = b.emit(times_shared(b, d, multiply(b, k, q)));
}

}  // namespace qn::portable
