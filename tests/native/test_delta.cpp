#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "harness.h"
#include "ops/cpu/delta/kernels.h"
#include "scratch.h"

using namespace qn;
using namespace qn::cpu;
using namespace qn::test;

namespace {

using Doubles = std::vector<double>;
using Floats = std::vector<float>;

constexpr DeltaHeads kReal = {1, 2, 128, 128, false}, kSmall = {2, 4, 16, 32, false};
constexpr DeltaHeads kOdd = {2, 6, 21, 37, true};
constexpr double kTolerance = 2e-5;

template <class Args>
void run(const DeltaKernel<Args>& kernel, const Args& args, int n_seqs, int n_threads) {
    Scratch scratch(kernel.scratch_bytes(args));
    const DeltaTasks tasks(args.heads, n_seqs, n_threads);
    for (int i = 0; i < tasks.size(); ++i) kernel.run(args, tasks[i], scratch.data());
}

// One token of one head, on the transposed state.
void step(const DeltaHeads& heads, const double* q, const double* k, const double* v, double g,
          double beta, double* state, double* out) {
    const double decay = std::exp(g);
    for (int j = 0; j < heads.value_dim; ++j, state += heads.key_dim) {
        double known = 0;
        for (int i = 0; i < heads.key_dim; ++i) known += (state[i] *= decay) * k[i];
        out[j] = 0;
        for (int i = 0; i < heads.key_dim; ++i) {
            out[j] += (state[i] += k[i] * beta * (v[j] - known)) * q[i];
        }
        out[j] /= std::sqrt(heads.key_dim);
    }
}

void normalize(double* x, int n, double divisor) {
    double squares = 0;
    for (int i = 0; i < n; ++i) squares += x[i] * x[i];
    for (int i = 0; i < n; ++i) x[i] /= std::sqrt(squares / divisor + 1e-6);
}

template <class T>
double inner(const Doubles& a, const std::vector<T>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Net {
    Net(DeltaHeads heads, int n_seqs, int n_tokens, int n_taps)
        : heads(heads),
          n_seqs(n_seqs),
          n_tokens(n_tokens),
          n_taps(n_taps),
          channels(heads.channels()),
          stride(channels + heads.value_width() + 2 * heads.n_value),
          projected(uniform(n_seqs * n_tokens * stride, -2, 2)),
          conv(uniform(n_taps * channels)),
          a(uniform(heads.n_value, -1, 0)),
          dt(uniform(heads.n_value, -4, 0)),
          norm(uniform(heads.value_dim, 0.5, 1.5)),
          conv_state(uniform(n_seqs * (n_taps - 1) * channels)),
          state(uniform(n_seqs * heads.value_width() * heads.key_dim)),
          out(n_seqs * n_tokens * heads.value_width(), NAN) {}

    // A tentative span is committed whole.
    void compute(Isa isa, int n_threads, bool is_tentative = false) {
        const DeltaLayout layout{heads, n_taps};
        const DeltaKernel<DeltaNetArgs>& kernel = delta_net_kernel(isa);
        const DeltaTasks tasks(heads, 1, n_threads);
        std::vector<std::atomic<int>> finished(heads.n_key);
        for (int seq = 0; seq < n_seqs; ++seq) {
            float* const conv_part = &conv_state[seq * layout.conv_size()];
            float* const recurrent_part = &state[seq * layout.recurrent_size()];
            Floats held(layout.state_size()), record(layout.record_size(), NAN);
            std::copy_n(conv_part, layout.conv_size(), held.begin());
            std::copy_n(recurrent_part, layout.recurrent_size(), &held[layout.recurrent()]);
            const Floats before = held;
            const float *qkv = &projected[seq * n_tokens * stride], *z = qkv + channels;
            const DeltaNetArgs args = {layout,
                                       n_tokens,
                                       1e-6f,
                                       qkv,
                                       z,
                                       z + heads.value_width(),
                                       stride,
                                       stride,
                                       stride,
                                       conv.data(),
                                       a.data(),
                                       dt.data(),
                                       norm.data(),
                                       held.data(),
                                       is_tentative ? record.data() : nullptr,
                                       &out[seq * n_tokens * heads.value_width()],
                                       finished.data()};
            Scratch scratch(kernel.scratch_bytes(args));
            for (int i = 0; i < tasks.size(); ++i) kernel.run(args, tasks[i], scratch.data());
            expect(is_tentative == (held == before), "only a tentative span leaves the state");
            for (int head = 0; is_tentative && head < heads.n_value; ++head)
                commit_kernel(isa).run(layout, held.data(), record.data(), n_tokens, head);
            std::copy_n(held.begin(), layout.conv_size(), conv_part);
            std::copy_n(&held[layout.recurrent()], layout.recurrent_size(), recurrent_part);
        }
        for (const auto& count : finished) expect(count == 0, "the counters are left at zero");
    }

    // Input t of a sequence, where negative ones are in the conv state.
    float input(int seq, int t, int channel) const {
        return t < 0 ? conv_state[((seq + 1) * (n_taps - 1) + t) * channels + channel]
                     : projected[(seq * n_tokens + t) * stride + channel];
    }

    void expect_result(const Net& result, const std::string& what) const {
        const int dk = heads.key_dim, dv = heads.value_dim;
        Doubles s(state.begin(), state.end()), y(out.size()), x(channels);
        for (int token = 0; token < n_seqs * n_tokens; ++token) {
            const int seq = token / n_tokens, t = token % n_tokens;
            for (int c = 0; c < channels; ++c) {
                double sum = 0;
                for (int tap = 0; tap < n_taps; ++tap) {
                    sum += double(conv[c * n_taps + tap]) * input(seq, t + tap - n_taps + 1, c);
                }
                x[c] = sum * sigmoid(sum);
            }
            for (int h = 0; h < 2 * heads.n_key; ++h) normalize(&x[h * dk], dk, 1);
            const float *z = &projected[token * stride + channels],
                        *gates = z + heads.value_width();
            for (int h = 0; h < heads.n_value; ++h) {
                const double* q = &x[heads.key_head(h) * dk];
                const double g =
                    a[h] * std::log1p(std::exp(double(gates[heads.n_value + h]) + dt[h]));
                double* o = &y[(token * heads.n_value + h) * dv];
                step(heads, q, q + heads.key_width(), &x[2 * heads.key_width() + h * dv], g,
                     sigmoid(gates[h]), &s[(seq * heads.n_value + h) * dk * dv], o);
                normalize(o, dv, dv);
                for (int j = 0; j < dv; ++j)
                    o[j] *= norm[j] * z[h * dv + j] * sigmoid(z[h * dv + j]);
            }
        }
        Floats last;
        for (int i = 0; i < n_seqs * (n_taps - 1) * channels; ++i) {
            const int row = i / channels, past = n_taps - 1;
            last.push_back(input(row / past, n_tokens - past + row % past, i % channels));
        }
        expect_close(result.out, y, kTolerance, what + ": output");
        expect_close(result.state, s, kTolerance, what + ": state");
        expect(result.conv_state == last, what + ": conv state");
    }

    DeltaHeads heads;
    int n_seqs, n_tokens, n_taps, channels, stride;
    Floats projected, conv, a, dt, norm, conv_state, state, out;
};

void check_net(Isa isa, const Net& before) {
    const std::string what = join(before.n_seqs, " x ", before.n_tokens, " tokens, width ",
                                  before.heads.key_dim, ", ", before.n_taps, " taps");
    Net alone = before, shared = before;
    alone.compute(isa, 1);
    shared.compute(isa, 64);
    before.expect_result(alone, what);
    expect(alone.out == shared.out && alone.state == shared.state &&
               alone.conv_state == shared.conv_state,
           what + ": the same on 64 threads");
    if (before.n_tokens > kShortSpan) return;
    Net tentative = before;
    tentative.compute(isa, 64, true);
    before.expect_result(tentative, what + ", tentative");
}

struct Rule {
    Rule(DeltaHeads heads, int n_tokens)
        : heads(heads),
          n_tokens(n_tokens),
          q(uniform(n_tokens * heads.key_width())),
          k(uniform(q.size())),
          v(uniform(n_tokens * heads.value_width())),
          g(uniform(n_tokens * heads.n_value, -0.2f, 0)),
          beta(uniform(g.size(), 0, 1)),
          state(uniform(heads.value_width() * heads.key_dim)) {}

    static HeadArray array(Floats& x, int n_heads, int width) {
        return {x.data(), false, 0, n_heads * width, width};
    }

    DeltaRuleArgs args() {
        DeltaRuleArgs args{};
        args.heads = heads;
        args.n_tokens = n_tokens;
        args.scale = 1 / std::sqrt(float(heads.key_dim));
        args.normalize = args.state_transposed = true;
        args.in = {array(q, heads.n_key, heads.key_dim), array(k, heads.n_key, heads.key_dim),
                   array(v, heads.n_value, heads.value_dim), array(g, heads.n_value, 1),
                   array(beta, heads.n_value, 1)};
        args.initial_state = state.data();
        return args;
    }

    // The operands in the order of the members, which become the output and the final state.
    std::vector<Doubles> operands() const {
        std::vector<Doubles> all;
        for (const Floats* x : {&q, &k, &v, &g, &beta, &state})
            all.emplace_back(x->begin(), x->end());
        return all;
    }

    std::pair<Doubles, Doubles> expected(std::vector<Doubles> x) const {
        const int dk = heads.key_dim, dv = heads.value_dim;
        for (size_t i = 0; i < q.size(); i += dk)
            normalize(&x[0][i], dk, 1), normalize(&x[1][i], dk, 1);
        Doubles out(v.size());
        for (int i = 0; i < n_tokens * heads.n_value; ++i) {
            const int h = i % heads.n_value;
            const int key = (i / heads.n_value * heads.n_key + heads.key_head(h)) * dk;
            step(heads, &x[0][key], &x[1][key], &x[2][i * dv], x[3][i], x[4][i], &x[5][h * dk * dv],
                 &out[i * dv]);
        }
        return {out, x[5]};
    }

    void check(Isa isa, const std::string& what) {
        Floats out(v.size(), NAN), final_state(state.size(), NAN);
        DeltaRuleArgs call = args();
        call.out = array(out, heads.n_value, heads.value_dim);
        call.final_state = final_state.data();
        run(delta_rule_kernel(isa), call, 1, 1);
        const auto [expected_out, expected_state] = expected(operands());
        expect_close(out, expected_out, kTolerance, what + ": output");
        expect_close(final_state, expected_state, kTolerance, what + ": state");
    }

    // Each operand's gradient must give the slope of the float64 loss in a random direction.
    void check_gradients(Isa isa, const std::string& what) {
        Floats d_out = uniform(v.size());
        const Floats d_state = uniform(state.size());
        Rule d = *this;
        DeltaBackwardArgs call = {args(), d_state.data(), d.args().in, d.state.data()};
        call.out = array(d_out, heads.n_value, heads.value_dim);
        run(delta_backward_kernel(isa), call, 1, 1);

        const std::vector<Doubles> gradients = d.operands();
        for (size_t which = 0; which < gradients.size(); ++which) {
            const Doubles& gradient = gradients[which];
            const Floats direction = uniform(gradient.size());
            const auto loss = [&](double step) {
                std::vector<Doubles> x = operands();
                for (size_t i = 0; i < direction.size(); ++i) x[which][i] += step * direction[i];
                const auto [out, last] = expected(x);
                return inner(out, d_out) + inner(last, d_state);
            };
            const double error = inner(gradient, direction) - (loss(1e-6) - loss(-1e-6)) / 2e-6;
            expect(std::abs(error) <= kTolerance * std::sqrt(inner(gradient, gradient)),
                   join(what, ": the slope of operand ", which, " is off by ", error));
        }
    }

    DeltaHeads heads;
    int n_tokens;
    Floats q, k, v, g, beta, state;
};

}  // namespace

QN_TEST(delta_net_at_every_boundary) {
    for (int n_tokens : {1, 2, 3, 7, 8, 15, 16, 17, 18, 32, 33}) {
        check_net(isa, Net(kSmall, 1, n_tokens, 4));
    }
    for (int n_tokens : {1, 35}) check_net(isa, Net(kReal, 1, n_tokens, 4));
}

QN_TEST(delta_net_of_any_shape) {
    for (int n_taps : {2, 5, 20}) {
        check_net(isa, Net(kOdd, 3, 1, n_taps));
        check_net(isa, Net(kOdd, 1, 3, n_taps));
        check_net(isa, Net(kOdd, 1, 34, n_taps));
    }
}

QN_TEST(delta_rule_of_any_shape) {
    for (int n_tokens : {1, 7, 8, 50}) Rule(kOdd, n_tokens).check(isa, join(n_tokens, " tokens"));
}

QN_TEST(delta_rule_on_hard_inputs) {
    Rule rule(kSmall, 200);
    for (size_t i = 0; i < rule.g.size(); ++i)
        rule.g[i] *= i / kSmall.n_value % 16 < 5 ? 2e4f : 0.01f;
    rule.check(isa, "fast, then slow decay");
    rule.g[77] = -INFINITY;
    rule.check(isa, "total decay");
    rule.g.assign(rule.g.size(), 0);
    rule.check(isa, "no decay");
    for (size_t i = 0; i < rule.k.size(); ++i) rule.k[i] = rule.k[i % kSmall.key_width()];
    rule.beta.assign(rule.beta.size(), 1);
    rule.check(isa, "identical keys");
}

QN_TEST(delta_rule_gradients) {
    for (int n_tokens : {1, 16, 17, 64, 65, 150}) {
        Rule(kSmall, n_tokens).check_gradients(isa, join(n_tokens, " tokens"));
    }
    Rule(kOdd, 70).check_gradients(isa, "odd shapes");
}
