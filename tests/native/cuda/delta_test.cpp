// The delta kernels against the token-by-token rule in float64.
#include "ops/cuda/delta/delta.h"

#include <cmath>

#include "harness.h"

namespace qn::cuda {
namespace {

using namespace test;
using Doubles = std::vector<double>;

constexpr float kEps = 1e-6f;
constexpr DeltaHeads kModelHeads{16, 32, 128, 128, false};

double silu(double x) { return x / (1 + std::exp(-x)); }

template <class T>
void normalise(T* x, int n, double divisor = 1) {
    double sum = 0;
    for (int i = 0; i < n; ++i) sum += x[i] * x[i];
    for (int i = 0; i < n; ++i) x[i] /= T(std::sqrt(sum / divisor + kEps));
}

struct Problem {
    DeltaHeads heads;
    int n_seqs, n_tokens;
    int n_taps;  // 0 for the rule alone

    // A token's row holds q, k, v, z, beta and g.
    int dim = heads.key_dim, channels = heads.channels(), width = heads.value_width();
    int betas = channels + width, gs = betas + heads.n_value;
    int stride = round_up(gs + heads.n_value, 32);
    size_t n_rows = size_t(n_seqs) * n_tokens;

    // Benchmarks repeat the first rows.
    std::vector<float> x = random_floats(std::min<size_t>(n_rows, 600) * stride);
    std::vector<float> state = random_floats(size_t(n_seqs) * width * dim, 0.3f);
    std::vector<float> history = random_floats(size_t(n_seqs) * std::max(n_taps - 1, 1) * channels);
    std::vector<float> conv = random_floats(size_t(channels) * std::max(n_taps, 1), 0.5f);
    std::vector<float> a = random_floats(heads.n_value, 0.05f, -0.2f),
                       dt = random_floats(heads.n_value);
    std::vector<float> norm = random_floats(dim, 0.2f, 1);

    // For the rule alone: unit keys that are pulled together by `likeness`, and the given gates.
    Problem& shape_inputs(float likeness, float beta, float (*g)(int token)) {
        const auto common = random_floats(2 * heads.key_width());
        for (size_t t = 0; t < x.size() / stride; ++t) {
            float* row = &x[t * stride];
            for (size_t i = 0; i < common.size(); ++i) row[i] += likeness * (common[i] - row[i]);
            for (int h = 0; h < 2 * heads.n_key; ++h) normalise(row + h * dim, dim);
            for (int h = 0; h < heads.n_value; ++h) {
                row[betas + h] = beta ? beta : 1 / (1 + std::exp(-row[betas + h]));
                row[gs + h] = g(int(t)) * std::abs(row[gs + h]);
            }
        }
        return *this;
    }
};

Problem ordinary(DeltaHeads heads, int n_seqs, int n_tokens, int n_taps) {
    Problem p{heads, n_seqs, n_tokens, n_taps};
    return n_taps ? p : p.shape_inputs(0, 0, [](int) { return -0.05f; });
}

struct Reference {
    Doubles y, state, history;

    explicit Reference(const Problem& p)
        : y(p.n_rows * p.width),
          state(p.state.begin(), p.state.end()),
          history(p.history.begin(), p.history.end()) {
        for (size_t t = 0; t < p.n_rows; ++t) {
            const size_t seq = t / p.n_tokens;
            Doubles row(&p.x[t * p.stride], &p.x[t * p.stride] + p.stride);
            if (p.n_taps) activate(p, row, &history[seq * (p.n_taps - 1) * p.channels]);
            for (int h = 0; h < p.heads.n_value; ++h) {
                double* o = &y[t * p.width + h * p.dim];
                step(p, row, h, &state[(seq * p.width + h * p.dim) * p.dim], o);
                if (!p.n_taps) continue;
                normalise(o, p.dim, p.dim);
                for (int i = 0; i < p.dim; ++i)
                    o[i] *= p.norm[i] * silu(row[p.channels + h * p.dim + i]);
            }
        }
    }

    static void activate(const Problem& p, Doubles& row, double* past) {
        const int last = p.n_taps - 1;
        for (int c = 0; c < p.channels; ++c) {
            double sum = row[c] * p.conv[c * p.n_taps + last];
            for (int i = 0; i < last; ++i) {
                sum += past[i * p.channels + c] * p.conv[c * p.n_taps + i];
                past[i * p.channels + c] = i + 1 < last ? past[(i + 1) * p.channels + c] : row[c];
            }
            row[c] = silu(sum);
        }
        for (int h = 0; h < 2 * p.heads.n_key; ++h) normalise(&row[h * p.dim], p.dim);
        for (int h = 0; h < p.heads.n_value; ++h) {
            row[p.betas + h] = 1 / (1 + std::exp(-row[p.betas + h]));
            row[p.gs + h] = p.a[h] * std::log1p(std::exp(row[p.gs + h] + p.dt[h]));
        }
    }

    static void step(const Problem& p, const Doubles& row, int head, double* s, double* o) {
        const double *q = &row[p.heads.key_head(head) * p.dim], *k = q + p.heads.key_width();
        const double *v = &row[2 * p.heads.key_width() + head * p.dim],
                     decay = std::exp(row[p.gs + head]);
        for (int j = 0; j < p.dim; ++j, s += p.dim) {
            double error = v[j];
            for (int i = 0; i < p.dim; ++i) error -= (s[i] *= decay) * k[i];
            for (int i = 0; i < p.dim; ++i)
                o[j] += (s[i] += k[i] * row[p.betas + head] * error) * q[i];
            o[j] /= std::sqrt(p.dim);
        }
    }
};

// Holds n_layers states, so that a benchmark can rotate over more than the L2 cache.
struct OnDevice {
    const Problem& p;
    int n_layers = 1;
    Buffer<float> x{p.x, p.n_rows * p.stride}, y{p.n_rows * p.width};
    Buffer<float> state{p.state, n_layers * p.state.size()},
        history{p.history, n_layers * p.history.size()};
    Buffer<float> conv{p.conv}, a{p.a}, dt{p.dt}, norm{p.norm};
    Buffer<unsigned> counters{{0u}, size_t(p.n_seqs) * p.heads.n_key};
    Buffer<char> workspace{delta_chunks_workspace(args(0))};

    DeltaArgs args(int layer) const {
        const Rows rows{x.data(), p.stride};
        const int keys = p.heads.key_width();
        DeltaArgs args{p.heads,
                       p.n_seqs,
                       p.n_tokens,
                       rows,
                       rows.from(keys),
                       rows.from(2 * keys),
                       rows.from(p.gs),
                       rows.from(p.betas),
                       1 / std::sqrt(float(p.dim)),
                       state.data() + layer * p.state.size(),
                       y.data(),
                       p.n_taps > 0,
                       {}};
        if (p.n_taps) {
            args.net = {p.n_taps,
                        conv.data(),
                        a.data(),
                        dt.data(),
                        norm.data(),
                        kEps,
                        history.data() + layer * p.history.size(),
                        rows.from(p.channels)};
        }
        return args;
    }

    void run(void* stream, int layer) const {
        if (p.n_tokens == 1) return delta_step(args(layer), counters.data(), stream);
        delta_chunks(args(layer), workspace.data(), stream);
    }
};

std::string describe(const Problem& p) {
    return join(p.n_taps ? "net " : "rule ", p.heads.n_key, p.heads.tiled ? " tiled in " : " in ",
                p.heads.n_value, " heads of ", p.dim, ", ", p.n_seqs, " x ", p.n_tokens, " tokens");
}

// Half precision rounds by 2^-11, and a result passes through a few roundings.
void check(const Problem& p, double half_tolerance = 2e-3) {
    const Reference want(p);
    const OnDevice device{p};
    device.run(nullptr, 0);
    const double tolerance = p.n_tokens == 1 ? 2e-6 : half_tolerance;
    expect_close(describe(p), device.y.read(), want.y, tolerance);
    expect_close("  state", device.state.read(), want.state, tolerance);
    if (!p.n_taps) return;
    expect_close("  conv state", device.history.read(), want.history, 0);
    expect("  counters", device.counters.read() == std::vector<unsigned>(device.counters.size()));
}

const Check shapes("delta shapes", [] {
    for (const int n_tokens : {1, 37}) {
        for (const int n_taps : {0, 4}) {
            check(ordinary({2, 4, 128, 128, false}, 2, n_tokens, n_taps));
            check(ordinary({1, 2, 128, 128, false}, 1, n_tokens, n_taps));
            check(ordinary({2, 6, 64, 64, true}, 1, n_tokens, n_taps));
            check(ordinary({1, 5, 32, 32, false}, 3, n_tokens, n_taps));
            check(ordinary({3, 3, 32, 32, true}, 1, n_tokens, n_taps));
        }
    }
});

const Check lengths("delta lengths", [] {
    for (const int n : {2, 3, 4, 31, 32, 33, 64, 65, 161})
        check(ordinary({1, 2, 32, 32, false}, 1, n, 4));
    for (const int n_taps : {2, 3}) {
        for (const int n : {1, 2, 40}) check(ordinary({1, 2, 64, 64, false}, 2, n, n_taps));
    }
});

// Spans of each length up to the problem's, through the table and in the second of two layers. The
// tentative ones are whole, and the commit keeps that many of their tokens.
void check_spans(const Problem& p, bool is_tentative) {
    const DeltaState layer{{p.heads, p.n_taps}, 0, 1};
    const DeltaLayout& layout = layer.layout;
    const int64_t size = 2 * layout.state_size();
    std::vector<float> start(p.n_seqs * size);
    for (int seq = 0; seq < p.n_seqs; ++seq) {
        float* const held = &start[seq * size + layer.state()];
        std::copy_n(&p.history[seq * layout.conv_size()], layout.conv_size(), held);
        std::copy_n(&p.state[seq * layout.recurrent_size()], layout.recurrent_size(),
                    held + layout.recurrent());
    }
    const OnDevice device{p};
    const Buffer<float> states{start}, records{{0.f}, size_t(p.n_seqs * 2 * layout.record_size())};
    const auto table = [&](bool is_whole) {
        std::vector<DeltaSpan> spans;
        for (int seq = 0; seq < p.n_seqs; ++seq) {
            float* const record = records.data() + seq * 2 * layout.record_size();
            spans.push_back({states.data() + seq * size, is_tentative ? record : nullptr,
                             seq * p.n_tokens, is_whole ? p.n_tokens : 1 + seq % p.n_tokens});
        }
        return spans;
    };
    const Buffer<DeltaSpan> spans{table(is_tentative)}, kept{table(false)};
    DeltaArgs args = device.args(0);
    args.spans = spans.data();
    args.set_layer(layer);
    if (p.n_tokens == 1 && !is_tentative) {
        delta_step(args, device.counters.data(), nullptr);
    } else {
        delta_short_spans(args, device.counters.data(), nullptr);
    }
    if (is_tentative) {
        expect("  left alone", states.read() == start);
        delta_commit(layout, 2, kept.data(), p.n_seqs, nullptr);
    }
    const std::vector<float> y = device.y.read(), after = states.read();
    for (int seq = 0; seq < p.n_seqs; ++seq) {
        Problem one = p;
        one.n_seqs = 1, one.n_rows = one.n_tokens = 1 + seq % p.n_tokens;
        one.x.erase(one.x.begin(), one.x.begin() + seq * p.n_tokens * p.stride);
        const float *before = &start[seq * size + layer.state()],
                    *held = &after[seq * size + layer.state()];
        one.history.assign(before, before + layout.conv_size());
        one.state.assign(before + layout.recurrent(),
                         before + layout.recurrent() + layout.recurrent_size());
        const Reference want(one);
        const float* const rows = &y[seq * p.n_tokens * p.width];
        expect_close((is_tentative ? "tentative " : "") + describe(one),
                     {rows, rows + want.y.size()}, want.y, 2e-6);
        expect_close("  conv state", {held, held + layout.conv_size()}, want.history, 0);
        held += layout.recurrent();
        expect_close("  state", {held, held + layout.recurrent_size()}, want.state, 2e-6);
    }
    expect("  counters", device.counters.read() == std::vector<unsigned>(device.counters.size()));
}

const Check spans("delta short spans", [] {
    for (const bool is_tentative : {false, true}) {
        check_spans(ordinary({1, 2, 128, 128, false}, 2, 1, 4), is_tentative);
        check_spans(ordinary({1, 2, 128, 128, false}, 4, 4, 4), is_tentative);
        check_spans(ordinary({2, 6, 64, 64, true}, 3, 3, 2), is_tentative);
        check_spans(ordinary({2, 2, 32, 32, true}, 8, 8, 3), is_tentative);
    }
});

const Check hard("delta hard inputs", [] {
    float (*const decays[])(int) = {
        [](int) { return 0.f; },
        [](int) { return -300.f; },
        [](int token) { return token % 32 < 9 ? -3000.f : -0.01f; },
        [](int token) { return token % 50 == 7 ? -INFINITY : -0.01f; },
    };
    for (const float likeness : {0.f, 0.5f, 1.f}) {
        for (const auto decay : decays) {
            check(Problem{{1, 1, 128, 128, false}, 1, 200, 0}.shape_inputs(likeness, 1, decay),
                  5e-3);
        }
    }
    check(Problem{{1, 1, 128, 128, false}, 1, 600, 0}.shape_inputs(1, 0.02f, decays[0]), 5e-3);
});

const Check ranges("delta huge and tiny values", [] {
    for (const int n_taps : {0, 4}) {
        for (const float size : {1e-5f, 1e7f}) {
            // The net's keys shrink below its eps too. The values grow along the way.
            Problem p = ordinary({1, 2, 64, 64, false}, 2, 100, n_taps);
            for (size_t t = 0; t < p.n_rows; ++t) {
                const float growth = t % 100 < 50 ? 1e-2f : 1;
                for (int i = 0; i < p.channels; ++i) {
                    p.x[t * p.stride + i] *= i >= 2 * p.heads.key_width() ? size * growth
                                             : n_taps                     ? size
                                                                          : 1;
                }
            }
            for (float& x : p.history) x *= size;
            for (float& x : p.state) x *= 1e-3f * size;
            check(p);
        }
    }
});

#ifndef QN_EMULATED
const Check full_size("delta full size", [] {
    for (const int n_seqs : {1, 16}) check(ordinary(kModelHeads, n_seqs, 1, 4));
    check(ordinary(kModelHeads, 1, 300, 4));
});
#endif

void time(const Problem& p, int n_layers) {
    const OnDevice device{p, n_layers};
    const double floats =
        double(p.n_rows) * (p.channels + p.width * (p.n_taps ? 2 : 1)) + 2. * p.state.size();
    measure(describe(p), n_layers, 4 * floats, 6. * p.n_rows * p.width * p.dim,
            [&](void* stream, int layer) { device.run(stream, layer); });
}

const Benchmark steps("delta step", [] {
    for (const int n_seqs : {1, 4, 16}) time(ordinary(kModelHeads, n_seqs, 1, 4), 72);
    time(ordinary(kModelHeads, 1, 1, 0), 72);
});

const Benchmark chunks("delta chunks", [] {
    for (const int n_taps : {0, 4}) {
        for (const int n : {32, 512, 2048, 8192}) time(ordinary(kModelHeads, 1, n, n_taps), 8);
    }
});

}  // namespace
}  // namespace qn::cuda
