// The product kernels against double precision, on weights as ggml decodes them.
#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "random_matrix.h"

namespace qn::cuda {
namespace {

using namespace test;
using Vector = std::vector<double>;

constexpr ggml_type kQ4 = GGML_TYPE_Q4_K, kQ6 = GGML_TYPE_Q6_K, kQ8 = GGML_TYPE_Q8_0;
constexpr ggml_type kTypes[] = {
    GGML_TYPE_Q4_0,  GGML_TYPE_Q5_0,    GGML_TYPE_Q8_0,   GGML_TYPE_Q2_K,   GGML_TYPE_Q3_K,
    GGML_TYPE_Q4_K,  GGML_TYPE_Q5_K,    GGML_TYPE_Q6_K,   GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS,
    GGML_TYPE_MXFP4, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ3_S,  GGML_TYPE_F32,    GGML_TYPE_F16,
    GGML_TYPE_BF16,  GGML_TYPE_IQ2_XXS, GGML_TYPE_IQ2_XS, GGML_TYPE_IQ2_S,  GGML_TYPE_NVFP4,
    GGML_TYPE_IQ1_S, GGML_TYPE_IQ1_M,   GGML_TYPE_Q4_1,   GGML_TYPE_Q5_1,   GGML_TYPE_Q1_0,
    GGML_TYPE_Q2_0,  GGML_TYPE_F8_E4M3};

// Rounding to a half errs by about 2e-4. A product rounds its input, a scale and the weight, and an
// expert chains three products.
constexpr double kProductTolerance = 8e-4, kExpertTolerance = 2e-3;
constexpr float kEps = 1e-6f;

// Activations, whose rows are further apart than they are wide.
struct Tokens {
    Tokens(int width, int count, float deviation = 1, float mean = 0)
        : width(width),
          stride(round_up(width, 4) + 4),
          host(random_floats(size_t(stride) * count, deviation, mean)),
          device(host) {}

    TokenRows rows() const { return {device.data(), stride}; }
    Vector operator[](int token) const {
        return Vector(&host[token * stride], &host[token * stride + width]);
    }

    int width, stride;
    std::vector<float> host;
    Buffer<float> device;
};

Vector rms_norm(Vector x, const Vector& weights) {
    const double mean = std::inner_product(x.begin(), x.end(), x.begin(), 0.) / double(x.size());
    for (size_t i = 0; i < x.size(); ++i) x[i] *= weights[i] / std::sqrt(mean + kEps);
    return x;
}

int whole_blocks(ggml_type type, int n) { return round_up(n, int(ggml_blck_size(type))); }

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Part {
    ggml_type type;
    int n_out;
};

// Several matrices take a norm, and a lone one a residual.
void check_projection(int n_in, int n_tokens, const std::vector<Part>& parts, float size = 1) {
    const bool normed = parts.size() > 1;
    const Tokens x(n_in, n_tokens, size), norm(n_in, 1, 0.3f, 1);
    const Tokens residual(parts[0].n_out, n_tokens, 0.1f * size);
    std::deque<RandomMatrix> weights;
    std::string name = join(n_tokens, " x ", n_in, " inputs of size ", size, " by");
    Projection p;
    int width = 0;
    for (const Part& part : parts) {
        p.matrices[p.n_matrices] = weights.emplace_back(part.type, n_in, part.n_out).matrix();
        p.offsets[p.n_matrices++] = width;
        width += part.n_out;
        name += join(' ', part.n_out, ' ', ggml_type_name(part.type));
    }
    const Buffer<float> y(size_t(width) * n_tokens);
    p.input = {x.rows(), n_tokens, normed ? norm.device.data() : nullptr, kEps,
               codebooks_for({p.matrices, p.matrices + p.n_matrices})};
    if (!normed) p.residual = residual.rows();
    p.y = {y.data(), width};
    const Buffer<uint8_t> workspace(projection_workspace(p) + 1);
    launch_projection(p, workspace.data(), nullptr);

    Vector want;
    for (int t = 0; t < n_tokens; ++t) {
        for (const RandomMatrix& w : weights) {
            const Vector product = w.times(normed ? rms_norm(x[t], norm[0]) : x[t]);
            for (size_t r = 0; r < product.size(); ++r) {
                want.push_back(product[r] + (normed ? 0 : residual.host[t * residual.stride + r]));
            }
        }
    }
    expect_close(name, y.read(), want, kProductTolerance);
}

void check_gated(int n_in, int n_tokens, int n_out, ggml_type gate_type, ggml_type up_type) {
    const Tokens x(n_in, n_tokens, 3), norm(n_in, 1, 0.3f, 1);
    const RandomMatrix gate(gate_type, n_in, n_out), up(up_type, n_in, n_out);
    const Buffer<float> y(size_t(n_out) * n_tokens);
    GatedProjection p;
    p.n_matrices = 2, p.matrices[0] = gate.matrix(), p.matrices[1] = up.matrix();
    p.input = {x.rows(), n_tokens, norm.device.data(), kEps,
               codebooks_for({gate.matrix(), up.matrix()})};
    p.y = {y.data(), n_out};
    const Buffer<uint8_t> workspace(gated_workspace(p));
    launch_gated(p, workspace.data(), nullptr);

    Vector want;
    for (int t = 0; t < n_tokens; ++t) {
        const Vector h = rms_norm(x[t], norm[0]), g = gate.times(h), u = up.times(h);
        for (int i = 0; i < n_out; ++i) want.push_back(g[i] * sigmoid(g[i]) * u[i]);
    }
    expect_close(
        join(n_tokens, " x ", n_in, " inputs gated by ", n_out, ' ', ggml_type_name(gate_type)),
        y.read(), want, kExpertTolerance);
}

struct MlpShape {
    int width;  // zero for none
    ggml_type gate, up, down;
};

struct RandomMlp {
    RandomMlp(int n_embd, const MlpShape& s, int n_experts)
        : gate(s.gate, n_embd, s.width, n_experts),
          up(s.up, n_embd, s.width, n_experts),
          down(s.down, s.width, n_embd, n_experts) {}

    void add(const Vector& x, int expert, double weight, Vector& y) const {
        Vector h = gate.times(x, expert);
        const Vector u = up.times(x, expert);
        for (size_t i = 0; i < h.size(); ++i) h[i] *= sigmoid(h[i]) * u[i];
        const Vector product = down.times(h, expert);
        for (size_t i = 0; i < y.size(); ++i) y[i] += weight * product[i];
    }

    RandomMatrix gate, up, down;
};

// The indices of the largest values, and among equals the lowest.
std::vector<int> best(const Vector& values, int count) {
    std::vector<int> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return values[a] > values[b]; });
    order.resize(count);
    return order;
}

struct MixtureShape {
    int n_embd, n_experts, n_used;
    MlpShape routed, shared = {};
    float gain = 1, logit_deviation = 1;
    bool is_scattered = false;  // pairs of experts share a place, and the last come first
};

void check_mixture(int n_tokens, const MixtureShape& s) {
    const Tokens x(s.n_embd, n_tokens, 3), norm(s.n_embd, 1, 0.3f * s.gain, s.gain);
    const Tokens residual(s.n_embd, n_tokens, 0.01f);
    const Tokens logits(s.n_experts, n_tokens, s.logit_deviation), shared_logit(1, n_tokens);
    std::deque<RandomMlp> mlps;
    mlps.emplace_back(s.n_embd, s.routed, s.n_experts);
    if (s.shared.width) mlps.emplace_back(s.n_embd, s.shared, 1);

    Mixture m;
    std::vector<Matrix> all;
    std::string name = join(n_tokens, " x ", s.n_embd, " inputs of gain ", s.gain, " through ",
                            s.n_used, " of ", s.n_experts, " experts,");
    for (size_t kind = 0; kind < mlps.size(); ++kind) {
        all.push_back(m.gate[kind] = mlps[kind].gate.matrix());
        all.push_back(m.up[kind] = mlps[kind].up.matrix());
        all.push_back(m.down[kind] = mlps[kind].down.matrix());
    }
    for (const Matrix& matrix : all) name += join(' ', ggml_type_name(matrix.type));
    const auto stored = [&](int e) { return s.is_scattered ? (s.n_experts - 1 - e) / 2 : e; };
    std::deque<Buffer<int64_t>> tables;
    for (Matrix* routed : {m.gate, m.up, m.down}) {
        if (!s.is_scattered) break;
        std::vector<int64_t> places;
        for (int e = 0; e < s.n_experts; ++e)
            places.push_back((stored(e) - 1) * routed->expert_bytes);
        routed->data += routed->expert_bytes;
        // A cache has one table for all three, and an upload has one for each.
        const bool shares = routed == m.up && n_tokens % 2;
        routed->places = shares ? m.gate[0].places : tables.emplace_back(places).data();
    }
    const Buffer<float> y(size_t(s.n_embd) * n_tokens);
    m.input = {x.rows(), n_tokens, norm.device.data(), kEps, codebooks_for(all)};
    m.logits = logits.rows(), m.shared_logit = shared_logit.rows();
    m.n_experts = s.n_experts, m.n_used = s.n_used;
    m.residual = residual.rows(), m.y = {y.data(), s.n_embd};
    const Buffer<uint8_t> workspace(mixture_workspace(m));
    const auto run = [&] {
        launch_experts_up(m, workspace.data(), nullptr);
        launch_experts_down(m, workspace.data(), nullptr);
        return y.read();
    };
    const std::vector<float> got = run();
    if (std::isnan(s.logit_deviation)) {
        return expect(name + ": NaN logits give NaN", std::isnan(got[0]) && std::isnan(got.back()));
    }

    Vector want;
    for (int t = 0; t < n_tokens; ++t) {
        const Vector h = rms_norm(x[t], norm[0]), scores = logits[t];
        const std::vector<int> chosen = best(scores, s.n_used);
        double total = 0;
        for (int e : chosen) total += std::exp(scores[e]);
        Vector sum = residual[t];
        for (int e : chosen) mlps[0].add(h, stored(e), std::exp(scores[e]) / total, sum);
        if (s.shared.width) mlps[1].add(h, 0, sigmoid(shared_logit[t][0]), sum);
        want.insert(want.end(), sum.begin(), sum.end());
    }
    expect_close(name, got, want, kExpertTolerance);
    if (s.n_experts > 8) expect("a second run gives the same bits", run() == got);
}

const Check projection_types("projections of every type", [] {
    for (ggml_type type : kTypes) {
        // Rows of small blocks may end within a chunk, and start at odd places.
        const int n_in = whole_blocks(type, 576);
        for (int n_tokens : {1, 11, 50}) check_projection(n_in, n_tokens, {{type, 37}});
        // Enough rows for the slab form to take two groups of tokens at once.
        check_projection(n_in, 11, {{type, 200 * current_gpu().n_sms}});
    }
});

const Check projection_shapes("projections of many shapes", [] {
    for (int n_tokens : {1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 97, 130}) {
        check_projection(256, n_tokens,
                         {{kQ6, 131}, {kQ4, 8}, {GGML_TYPE_F32, 1}, {GGML_TYPE_IQ4_XS, 20}});
    }
    for (int n_tokens : {1, 3, 100}) {
        check_projection(512, n_tokens, {{kQ4, 1300}, {kQ8, 300}});
        check_projection(64, n_tokens, {{GGML_TYPE_MXFP4, 9}});
    }
    for (int n_tokens : {2, 9}) {
        check_projection(17408, n_tokens, {{kQ8, 18}});
        check_projection(5120, n_tokens, {{kQ6, 17}, {GGML_TYPE_F32, 9}});
    }
});

const Check projection_slices("projections in slices", [] {
    // The last slice has every number of chunks, and so of teams. Blocks cross between slices.
    for (int n_chunks = 9; n_chunks <= 16; ++n_chunks) {
        const int n_tokens = n_chunks % 2 ? n_chunks - 7 : n_chunks;
        const int n_rows = n_tokens > 8 ? 50 * current_gpu().n_sms : 90;
        check_projection(n_chunks * kChunk, n_tokens, {{kQ4, n_rows}, {kQ8, 35}, {kQ6, 16}});
    }
    // Several laps of the ring of stages.
    for (int n_tokens : {8, 20}) check_projection(2048, n_tokens, {{kQ6, 2000}});
    for (int n_tokens : {1, 3, 12, 40}) {
        check_gated(2560, n_tokens, 44, kQ4, kQ6);
        check_gated(320, n_tokens, 300, GGML_TYPE_BF16, GGML_TYPE_IQ4_NL);
    }
});

const Check projection_lengths("projections of long prompts", [] {
    for (ggml_type type : kTypes) {
        check_projection(whole_blocks(type, 320), 129, {{type, 21}});
    }
    for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32})
        check_projection(576, 129, {{type, kRouterRows + 3}});
    // A block's tiles come alone and in pairs, and cross from one matrix to the next.
    check_projection(512, 800, {{kQ6, 130}, {GGML_TYPE_BF16, 7}, {kQ4, 64}});
    // Rows too long for a whole block of them, and more than one band of tokens.
    check_projection(256, 1100, {{kQ8, 200}, {GGML_TYPE_IQ4_XS, 3}});
});

const Check projection_ranges("projections of huge and tiny inputs", [] {
    for (int n_tokens : {1, 2, 9, 70}) {
        for (float size : {1e7f, 1e-9f}) check_projection(512, n_tokens, {{kQ4, 16}}, size);
    }
});

const Check mixture_types("experts of every type", [] {
    constexpr int kCount = std::size(kTypes);
    for (int i = 0; i < kCount; ++i) {
        const auto type = [&](int step) { return kTypes[(i + step) % kCount]; };
        const MlpShape routed{256, type(0), type(i % 2), type(3)};
        for (int n_tokens : {1, 7}) {
            check_mixture(n_tokens, {256, 2, 1, routed, {256, type(7), type(8), type(10)}});
        }
    }
});

const Check mixture_shapes("experts of many shapes", [] {
    const MlpShape narrow{64, kQ4, kQ4, kQ8}, wide{576, kQ6, kQ6, GGML_TYPE_Q4_0};
    for (int n_tokens : {1, 3, 40, 64, 150}) check_mixture(n_tokens, {256, 5, 2, narrow, wide});
    for (int n_tokens : {2, 7}) {
        check_mixture(n_tokens, {256, 3, 3, wide});
        check_mixture(n_tokens, {320, 40, 4, {128, kQ8, kQ8, kQ8}, {64, kQ8, kQ8, kQ8}});
    }
    for (int n_tokens : {1, 7}) {
        check_mixture(n_tokens, {2560, 512, 10, narrow, narrow});
        check_mixture(n_tokens, {256, 20, 16, {1024, kQ4, kQ4, kQ8}, narrow});
        check_mixture(n_tokens,
                      {7168, 2, 1, {64, kQ8, kQ6, kQ8}, {64, GGML_TYPE_F32, GGML_TYPE_F16, kQ8}});
    }
    check_mixture(7, {256, 2, 1, {2304, kQ4, kQ4, kQ4}});  // too wide for the slab form
});

const Check mixture_batches("experts of a batch", [] {
    const MlpShape routed{512, kQ4, kQ4, kQ6};
    for (int n_tokens : {4, 8})
        check_mixture(n_tokens, {2304, 9, 4, {320, kQ4, kQ4, kQ8}, {448, kQ8, kQ8, kQ8}});
    check_mixture(12, {1024, 72, 3, routed, {512, GGML_TYPE_BF16, GGML_TYPE_BF16, kQ4}});
    // Tiles so small that shared memory would hold more of them than the block has threads.
    const MlpShape floats{64, GGML_TYPE_F16, GGML_TYPE_F16, GGML_TYPE_F16};
    check_mixture(4, {1024, 9, 1, floats, floats});
    // More items than the blocks that fit on the GPU could list.
    const MlpShape tiny{64, kQ8, GGML_TYPE_F16, kQ8};
    check_mixture(50, {64, 512, 16, tiny, tiny});
});

const Check mixture_lengths("experts of long prompts", [] {
    for (ggml_type type : kTypes) {
        const int width = ggml_blck_size(type) == kChunk ? 256 : whole_blocks(type, 320);
        check_mixture(65, {256, 4, 1, {width, type, type, type}});
    }
    const MlpShape routed{256, kQ4, kQ4, kQ6}, shared{64, kQ8, kQ8, kQ8};
    for (int n_experts : {9, 3})
        check_mixture(n_experts > 3 ? 70 : 110, {1024, n_experts, 2, routed, shared});
});

const Check mixture_places("experts that lie anywhere", [] {
    const MlpShape routed{256, kQ4, kQ4, kQ6}, shared{64, kQ8, kQ8, kQ8};
    for (int n_tokens : {1, 2, 3, 9, 70})
        check_mixture(n_tokens, {256, 7, 3, routed, shared, 1, 1, /*is_scattered=*/true});
});

const Check mixture_extremes("experts at the extremes", [] {
    const MlpShape mlp{256, kQ4, kQ4, kQ6};
    for (int n_tokens : {1, 7, 66}) {
        // Some SwiGLUs are too large to be kept as halves; then nearly all, and the inputs too.
        for (float gain : {30.f, 1e5f}) check_mixture(n_tokens, {256, 4, 2, mlp, mlp, gain});
        check_mixture(n_tokens, {256, 99, 3, mlp, {}, 1, 0});    // all logits tie
        check_mixture(n_tokens, {256, 5, 2, mlp, mlp, 1, NAN});  // the choice must stay in range
    }
});

#ifndef QN_EMULATED
const Check full_size("products at full size", [] {
    for (int n_tokens : {1, 4, 16, 200, 1000}) {
        check_projection(2048, n_tokens, {{kQ6, 8192}, {kQ4, 4096}, {kQ4, 64}});
        check_projection(4096, n_tokens, {{kQ4, 2048}});
        check_projection(2048, n_tokens, {{GGML_TYPE_F32, 512}, {GGML_TYPE_F32, 1}});
    }
    for (int n_tokens : {4, 16, 64, 300}) {
        check_gated(5120, n_tokens, 17408, kQ4, kQ4);
        check_projection(17408, n_tokens, {{kQ6, 5120}});
    }
    const MlpShape routed{512, kQ4, kQ4, kQ6}, shared{512, kQ8, kQ8, kQ8};
    for (int n_tokens : {1, 4, 16, 50, 80})
        check_mixture(n_tokens, {2048, 512, 10, routed, shared});
    check_mixture(300, {2048, 9, 2, routed, shared});
});
#endif

const Check swiglu("swiglu", [] {
    constexpr int kWidth = 1100, kTokens = 3;
    const Tokens gate(kWidth, kTokens, 4), up(kWidth, kTokens), scale(1, kTokens);
    for (bool scaled : {false, true}) {
        const Buffer<float> y(kWidth * kTokens);
        launch_swiglu(gate.rows(), up.rows(), scaled ? scale.rows() : TokenRows{},
                      {y.data(), kWidth}, kWidth, kTokens, nullptr);
        Vector want;
        for (int t = 0; t < kTokens; ++t) {
            const Vector g = gate[t], u = up[t];
            const double factor = scaled ? sigmoid(scale[t][0]) : 1;
            for (int i = 0; i < kWidth; ++i) want.push_back(g[i] * sigmoid(g[i]) * u[i] * factor);
        }
        expect_close(scaled ? "with a scale" : "without", y.read(), want, 1e-6);
    }
});

}  // namespace
}  // namespace qn::cuda
