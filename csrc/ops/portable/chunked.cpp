// The chunked delta rule. With entry state S, rows as tokens, G = cumsum(g), and
// D[i,j] = exp(g[j+1] + ... + g[i]) for i >= j, else 0:
//
//   U = (I + strictly_lower(beta (K K^T) D))^-1 beta (V - exp(G) (K S))
//   O = exp(G) (Q S) + ((Q K^T) D) U
//   S = exp(G[last]) S + K^T (D[last] U)
//
// What does not depend on S is computed for all chunks at once. A matrix M[i,j] has j as ggml's
// dimension 0, so product(A, B) is B A^T.

#include "ops/portable/chunks.h"

namespace qn::portable {

constexpr int C = kChunk;

Tensor join_in_place(Builder& b, Tensor joined, Tensor chunk, int index, int n_chunks) {
    const int64_t dim = chunk->ne[0], n = chunk->ne[1], width = ggml_nelements(chunk) / C;
    Tensor all = b.once(join("chunks ", n_chunks),
                        [&] { return b.scratch(GGML_TYPE_F32, {width, C * n_chunks}); });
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
    const Chunks c(b, op, product);

    // U and O are transposed, like the state, so that every product sums over dimension 0.
    Tensor stored = group_state(b, op.state, heads);
    Tensor state = reshape(b, stored, {heads.key_dim, heads.value_dim, heads.n_value});
    Tensor y = nullptr;
    for (int i = 0; i < n_chunks; ++i) {
        const auto at = [&](Tensor x) { return chunk_of(b, x, i); };
        Tensor decay = at(c.decay);
        const auto recall = [&](Tensor keys) {
            return ggml_mul(ctx, product(b, at(keys), state), decay);
        };

        Tensor u = product(b, at(c.solver), ggml_sub(ctx, at(c.v_transposed), recall(c.k)));
        Tensor o = ggml_add(ctx, recall(c.q), product(b, at(c.scores), u));
        o = axes(b, reshape(b, o, {C, heads.value_dim, heads.group(), heads.n_key}), {1, 2, 3, 0});
        y = joiner(b, y, ungroup_rows(b, o, heads), i, n_chunks);

        state = ggml_add(ctx, ggml_mul(ctx, state, at(c.whole_decay)),
                         product(b, at(c.k_transposed), ggml_mul(ctx, u, at(c.last_decay))));
    }
    y = ggml_view_4d(ctx, y, y->ne[0], y->ne[1], y->ne[2], n_tokens, y->nb[1], y->nb[2], y->nb[3],
                     0);
    return store_state(b, op, state, stored, y);
}

}  // namespace qn::portable
