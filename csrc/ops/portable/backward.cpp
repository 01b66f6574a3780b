// The delta rule's backward pass, with the formulas of ops/cpu/delta/gradients.h. Two loops over
// the chunks carry the state forward and its gradient back; the rest is done for all chunks at
// once.

#include "ops/portable/chunks.h"

namespace qn::portable {
namespace {

constexpr int C = kChunk;

// GPUs multiply float32 matrices with 11 bits of each element, too few for gradients that pass
// through several products. The leading 8 bits survive that, so the rest are multiplied apart.
Tensor precise_product(Builder& b, Tensor left, Tensor right) {
    ggml_context* ctx = b.ctx();
    if (back_end(b) == DeviceKind::cpu || !b.supports(ggml_cast(ctx, left, GGML_TYPE_BF16))) {
        return product(b, left, right);
    }
    const auto leading = [&](Tensor x) {
        return ggml_cast(ctx, ggml_cast(ctx, x, GGML_TYPE_BF16), GGML_TYPE_F32);
    };
    Tensor left_high = leading(left), right_high = leading(right);
    Tensor rest = ggml_add(ctx, product(b, ggml_sub(ctx, left, left_high), right),
                           product(b, left_high, ggml_sub(ctx, right, right_high)));
    return ggml_add(ctx, product(b, left_high, right_high), rest);
}

// One tensor of each chunk, collected along the last dimension.
class Stack {
public:
    Stack(Builder& b, int n_chunks) : b_(b), n_chunks_(n_chunks) {}

    Tensor put(int index, Tensor x) {
        if (!all_) all_ = b_.scratch(GGML_TYPE_F32, {x->ne[0], x->ne[1], x->ne[2], n_chunks_});
        written_ = b_.emit(ggml_cpy(b_.ctx(), x, after(written_, chunk_of(b_, all_, index))));
        return x;
    }

    Tensor all() const { return after(written_, axes(b_, all_, {0, 1, 2, 3})); }

private:
    Builder& b_;
    int n_chunks_;
    Tensor all_ = nullptr, written_ = nullptr;
};

// A name that ends in _t is a transposed matrix, as the state is.
class Backward {
public:
    Backward(Builder& b, const DeltaRuleBackward& op)
        : b_(b),
          ctx_(b.ctx()),
          op_(op),
          heads_(op.rule.heads),
          n_tokens_(op.d_y->ne[1]),
          n_chunks_(int(ceil_div<int64_t>(n_tokens_, C))),
          c_(b, op.rule, precise_product),
          q_t_(flip(c_.q)),
          d_o_(in_chunks(b, op.d_y, n_tokens_, heads_.n_value, kRows)) {}

    std::array<Tensor, 5> lower_all() {
        carry_state();
        carry_gradient();
        Tensor state_t = states_.all(), d_state_t = d_states_.all(), state = flip(state_t);
        Tensor u = flip(u_t_.all()), x = flip(x_t_.all());
        Tensor e = column(c_.decay), beta = column(c_.beta), d_v = mul(x, beta);

        // Through the products with the states.
        Tensor q_entry = mul(times(d_o_, state), e), k_entry = mul(times(d_v, state), e);
        Tensor k_exit = mul(times(u, flip(d_state_t)), column(c_.last_decay));

        // Through the squares. `m` and `minus_d_a` have their signs turned.
        Tensor d_p = times(d_o_, u), d_qk = mul(d_p, c_.d);
        Tensor minus_d_a = mul(mul(times(x, u), c_.d), strictly_lower(b_)),
               m = mul(minus_d_a, beta);
        Tensor d_q = add(q_entry, times(d_qk, c_.k_transposed));
        Tensor d_k = sub(add(sub(k_exit, k_entry), times(flip(d_qk), q_t_)),
                         times(add(m, flip(m)), c_.k_transposed));
        Tensor d_beta = sub(sums(mul(x, flip(w_t_.all()))), sums(shared(minus_d_a, c_.kk)));

        // Of the logarithms of D, e and d, each then summed over the tokens that its decay spans.
        Tensor pairs = sub(mul(d_p, c_.scores), shared(m, c_.kk));
        Tensor entry = sub(sums(shared(q_entry, c_.q)), sums(shared(k_entry, c_.k)));
        Tensor exit = reshape(b_, sums(shared(k_exit, c_.k)), by_head(C, 1));
        Tensor overlap =
            sums(reshape(b_, sums(mul(state_t, d_state_t)), by_head(heads_.value_dim, 1)));
        Tensor spanning = mul(add(times(pairs, strictly_lower(b_)), entry), lower(b_));
        Tensor d_g = add(sums(flip(spanning)), column(times(exit, strictly_lower(b_))));
        d_g = add(d_g, mul(overlap, c_.whole_decay));

        return {by_token(ggml_scale(ctx_, sum_over_group(d_q), op_.rule.scale)),
                by_token(sum_over_group(d_k)), by_token(d_v), by_token(d_g), by_token(d_beta)};
    }

private:
    Tensor add(Tensor x, Tensor y) const { return ggml_add(ctx_, x, y); }
    Tensor sub(Tensor x, Tensor y) const { return ggml_sub(ctx_, x, y); }
    Tensor mul(Tensor x, Tensor y) const { return ggml_mul(ctx_, x, y); }
    Tensor sums(Tensor x) const { return ggml_sum_rows(ctx_, x); }
    Tensor flip(Tensor x) const { return transposed(b_, x); }
    Tensor shared(Tensor each, Tensor keys) const { return times_shared(b_, each, keys); }
    // x y^T, where y may belong to the key head.
    Tensor times(Tensor x, Tensor y) const { return precise_product(b_, y, x); }

    Shape by_head(int64_t n0, int64_t n1) const { return {n0, n1, heads_.n_value, n_chunks_}; }
    Tensor column(Tensor row) const { return reshape(b_, row, by_head(1, C)); }

    void carry_state() {
        Tensor state = op_.rule.state;
        for (int i = 0; i < n_chunks_; ++i) {
            const auto at = [&](Tensor x) { return chunk_of(b_, x, i); };
            states_.put(i, state);
            Tensor w =
                w_t_.put(i, sub(at(c_.v_transposed), mul(times(state, at(c_.k)), at(c_.decay))));
            Tensor u = u_t_.put(i, times(w, at(c_.solver)));
            state = add(mul(state, at(c_.whole_decay)),
                        times(mul(u, at(c_.last_decay)), at(c_.k_transposed)));
        }
    }

    void carry_gradient() {
        Tensor d_o_t = flip(d_o_), inverse_t = flip(c_.inverse);
        Tensor from_scores = times(d_o_t, flip(c_.scores));
        Tensor from_queries = times(mul(d_o_t, c_.decay), q_t_), d_ks = mul(c_.beta, c_.decay);
        Tensor d_state = op_.d_state;
        for (int i = n_chunks_ - 1; i >= 0; --i) {
            const auto at = [&](Tensor x) { return chunk_of(b_, x, i); };
            d_states_.put(i, d_state);
            Tensor d_u = add(mul(times(d_state, at(c_.k)), at(c_.last_decay)), at(from_scores));
            Tensor x = x_t_.put(i, times(d_u, at(inverse_t)));
            d_state = sub(add(mul(d_state, at(c_.whole_decay)), at(from_queries)),
                          times(mul(x, at(d_ks)), at(c_.k_transposed)));
        }
        b_.emit(ggml_cpy(ctx_, d_state, op_.d_state));
    }

    Tensor sum_over_group(Tensor x) const {
        const int64_t size = heads_.key_dim * C, group = size * heads_.group();
        Tensor sum = nullptr;
        for (int64_t first = 0; first < group; first += size) {
            Tensor share =
                ggml_cont(ctx_, view(b_, x, {heads_.key_dim, C, heads_.n_key, n_chunks_},
                                     {1, heads_.key_dim, group, group * heads_.n_key}, first));
            sum = sum ? add(sum, share) : share;
        }
        return sum;
    }

    // [dim, C, heads, chunks] as [dim heads, tokens]
    Tensor by_token(Tensor x) const {
        const int64_t width = x->ne[0] * x->ne[2];
        Tensor padded = ggml_cont(ctx_, axes(b_, x, kRows));
        return b_.emit(ggml_view_2d(ctx_, padded, width, n_tokens_, width * sizeof(float), 0));
    }

    Builder& b_;
    ggml_context* const ctx_;
    const DeltaRuleBackward& op_;
    const DeltaHeads heads_;
    const int64_t n_tokens_;
    const int n_chunks_;
    const Chunks c_;
    const Tensor q_t_, d_o_;
    Stack states_{b_, n_chunks_}, w_t_{b_, n_chunks_}, u_t_{b_, n_chunks_};
    Stack d_states_{b_, n_chunks_}, x_t_{b_, n_chunks_};  // the former at each chunk's exit
};

}  // namespace

std::array<Tensor, 5> backward_form(Builder& b, const DeltaRuleBackward& op) {
    return Backward(b, op).lower_all();
}

}  // namespace qn::portable
