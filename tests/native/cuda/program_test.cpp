// Programs against the same ops in a kernel each, which the other tests hold to float64.
#include "ops/cuda/program/program.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "ops/cuda/counters.h"
#include "random_matrix.h"
#ifndef QN_EMULATED
#include "runtime/cuda/handles.h"
#endif

namespace qn::cuda {
namespace {

using namespace test;

constexpr ggml_type kQ4 = GGML_TYPE_Q4_K, kQ6 = GGML_TYPE_Q6_K, kQ8 = GGML_TYPE_Q8_0,
                    kF32 = GGML_TYPE_F32;
constexpr int kDim = 128;
constexpr float kEps = 1e-6f;
// Both round a product's input to 16 bits, which a last bit before can tip either way.
constexpr double kTolerance = 2e-4;

struct Types {
    ggml_type qkv = kQ6, dense = kQ4, router = kF32;
    ggml_type gate = kQ4, up = kQ4, down = kQ6, shared = kQ8;
};

struct Shape {
    int n_embd = 256, n_key = 1, n_value = 2, n_taps = 4;
    int n_experts = 8, n_used = 2, width = 256, shared_width = 256;
    bool tiled = false;
};

// Delta layers whose activations take turns in the same few buffers.
class Stack {
public:
    Stack(const Shape& s, const std::vector<Types>& layers)
        : s_(s),
          heads_{s.n_key, s.n_value, kDim, kDim, s.tiled},
          layer_state_((s.n_taps - 1) * heads_.channels() + heads_.value_width() * kDim),
          first_state_(random_floats(10007, 0.2f)),
          state_(first_state_, layers.size() * layer_state_) {
        for (size_t i = 0; i < layers.size(); ++i) {
            add_delta_net(layers[i], state_.data() + i * layer_state_);
            add_experts(layers[i]);
        }
    }

    // Returns the number of ops in each program.
    std::vector<size_t> step(bool with_programs, void* stream = nullptr,
                             uint64_t* stamps = nullptr) const {
        std::vector<size_t> lengths;
        for (auto op = ops_.begin(); op != ops_.end();) {
            const size_t count =
                with_programs ? launch_program({op, ops_.end()}, exchange_, stamps, stream) : 0;
            if (count) lengths.push_back(count), op += count;
            if (!count) std::visit([&](const auto& what) { launch(what, stream); }, op++->what);
        }
        return lengths;
    }

    // Each token's result, then the last one's delta net and the state.
    std::vector<std::vector<float>> run(const std::vector<std::vector<float>>& tokens,
                                        bool with_programs) const {
        const Buffer<float> first(first_state_, state_.size());
        cudaMemcpy(state_.data(), first.data(), first.bytes(), cudaMemcpyDefault);
        std::vector<std::vector<float>> results;
        for (const auto& token : tokens) {
            cudaMemcpy(x_.data(), token.data(), x_.bytes(), cudaMemcpyDefault);
            step(with_programs);
            results.push_back(x_.read());
        }
        results.push_back(mixed_.read()), results.push_back(state_.read());
        return results;
    }

private:
    void launch(const Projection& p, void* stream) const { launch_projection(p, nullptr, stream); }
    void launch(const GatedProjection& p, void* stream) const {
        launch_gated(p, workspace_.data(), stream);
    }
    void launch(const DeltaArgs& a, void* stream) const { delta_step(a, counters_.data(), stream); }
    void launch(const ExpertsUp& m, void* stream) const {
        launch_experts_up(m, workspace_.data(), stream);
    }
    void launch(const ExpertsDown& m, void* stream) const {
        launch_experts_down(m, workspace_.data(), stream);
    }

    Matrix weights(ggml_type type, int n_in, int n_out, int n_experts = 1) {
        return matrices_.emplace_back(type, n_in, n_out, n_experts).matrix();
    }

    const float* floats(int n, float deviation, float mean = 0) {
        return vectors_.emplace_back(random_floats(n, deviation, mean)).data();
    }

    Projection add_projection(float* x, const float* norm, const std::vector<Matrix>& matrices,
                              float* y, float* residual = nullptr) {
        Projection p;
        p.input = {{x}, 1, norm, kEps, codebooks_for(matrices)};
        int width = 0;
        for (const Matrix& m : matrices) {
            p.matrices[p.n_matrices] = m, p.offsets[p.n_matrices++] = width;
            width += round_up(m.n_out, 8);
        }
        p.residual = {residual}, p.y = {y};
        ops_.push_back({p});
        return p;
    }

    void add_delta_net(const Types& t, float* state) {
        const int n_embd = s_.n_embd, channels = heads_.channels(), width = heads_.value_width();
        add_projection(x_.data(), floats(n_embd, 0.3f, 1),
                       {weights(t.qkv, n_embd, channels), weights(t.dense, n_embd, width),
                        weights(t.dense, n_embd, 2 * s_.n_value)},
                       wide_.data());
        const Rows q{wide_.data()}, z = q.from(channels), beta = z.from(width);
        ops_.push_back({DeltaArgs{
            heads_,
            1,
            1,
            q,
            q.from(heads_.key_width()),
            q.from(2 * heads_.key_width()),
            beta.from(s_.n_value),
            beta,
            1 / std::sqrt(float(kDim)),
            state,
            mixed_.data(),
            true,
            {s_.n_taps, floats(channels * s_.n_taps, 0.5f), floats(s_.n_value, 0.05f, -0.2f),
             floats(s_.n_value, 1), floats(kDim, 0.2f, 1), kEps, state + width * kDim, z}}});
        add_projection(mixed_.data(), nullptr, {weights(t.dense, width, n_embd)}, middle_.data(),
                       x_.data());
    }

    void add_experts(const Types& t) {
        const int n_embd = s_.n_embd;
        const Projection route = add_projection(
            middle_.data(), floats(n_embd, 0.3f, 1),
            {weights(t.router, n_embd, s_.n_experts), weights(t.router, n_embd, 1)}, wide_.data());
        Mixture m;
        m.gate[0] = weights(t.gate, n_embd, s_.width, s_.n_experts);
        m.up[0] = weights(t.up, n_embd, s_.width, s_.n_experts);
        m.down[0] = weights(t.down, s_.width, n_embd, s_.n_experts);
        if (s_.shared_width) {
            m.gate[1] = weights(t.shared, n_embd, s_.shared_width);
            m.up[1] = weights(t.shared, n_embd, s_.shared_width);
            m.down[1] = weights(t.shared, s_.shared_width, n_embd);
        }
        m.input = route.input;
        m.input.books = codebooks_for({m.gate[0], m.up[0], m.down[0], m.gate[1]});
        m.logits = route.y, m.shared_logit = {route.y.data + route.offsets[1]};
        m.n_experts = s_.n_experts, m.n_used = s_.n_used;
        m.residual = m.input.x, m.y = {x_.data()};
        ops_.push_back({ExpertsUp{m}}), ops_.push_back({ExpertsDown{m}});
    }

    const Shape s_;
    const DeltaHeads heads_;
    const size_t layer_state_;
    const std::vector<float> first_state_;
    const Buffer<float> state_, x_{random_floats(s_.n_embd)}, middle_{size_t(s_.n_embd)};
    const Buffer<float> mixed_{size_t(heads_.value_width())}, wide_{1 << 15}, workspace_{1 << 15};
    std::deque<RandomMatrix> matrices_;
    std::deque<Buffer<float>> vectors_;
    std::vector<ProgramOp> ops_;
    Counters counters_;
    Exchange exchange_;
};

// `lengths` are those of the programs that the layers must become.
void check_stack(const std::string& name, const Shape& shape, const std::vector<Types>& layers,
                 const std::vector<size_t>& lengths, int n_tokens = 1) {
    if (!runs_programs()) return;
    const Stack stack(shape, layers);
    std::vector<std::vector<float>> tokens;
    for (int i = 0; i < n_tokens; ++i) tokens.push_back(random_floats(shape.n_embd));
    const auto want = stack.run(tokens, false), got = stack.run(tokens, true);
    for (size_t i = 0; i < want.size(); ++i) {
        expect_close(join(name, ", result ", i), got[i], {want[i].begin(), want[i].end()},
                     kTolerance);
    }
    if (n_tokens > 1) expect("a second run gives the same bits", stack.run(tokens, true) == got);
    expect(name + " has the expected programs", stack.step(true) == lengths);
}

const Check tokens("programs: several tokens",
                   [] { check_stack("two layers", {}, {{}, {}}, {12}, 3); });

const Check types("programs: every type", [] {
    using T = ggml_type;
    constexpr T kIq3 = GGML_TYPE_IQ3_XXS, kF16 = GGML_TYPE_F16, kBf16 = GGML_TYPE_BF16;
    const Types first{GGML_TYPE_Q5_K, GGML_TYPE_Q4_0, kBf16, kIq3, kIq3, GGML_TYPE_Q3_K, kQ6};
    const Types second{kF16,           GGML_TYPE_IQ4_NL, kQ8,           GGML_TYPE_Q2_K,
                       GGML_TYPE_Q2_K, GGML_TYPE_MXFP4,  GGML_TYPE_Q5_0};
    const Types third{GGML_TYPE_IQ3_S, GGML_TYPE_IQ4_XS, kF32, kF16, kF16, kBf16, kF32};
    check_stack("quantised", {}, {first, second}, {12});
    check_stack("floats", {256, 1, 2, 4, 4, 1, 64, 64}, {third}, {6});
});

const Check shapes("programs: many shapes", [] {
    const Types q8{kQ8, kQ8, kF32, kQ8, kQ8, kQ8, kQ8};
    check_stack("ragged chunks", {320, 1, 3, 4, 12, 3, 320, 320}, {q8}, {6});
    check_stack("no shared expert", {256, 2, 6, 4, 40, 10, 64, 0, true}, {q8}, {6});
    check_stack("more than a program holds", {}, std::vector<Types>(6), {25, 10});
});

// What follows such an op starts from memory, and not from the exchange.
const Check gaps("programs: ops that are not covered", [] {
    Types unlike;
    unlike.up = kQ6;
    check_stack("unlike gate and up", {}, {{}, unlike, {}}, {10, 6});
    Shape odd;
    odd.n_experts = 7;
    check_stack("an odd number of experts", odd, {{}, {}}, {});
});

// A program that took such bits for a missing result would never end.
const Check nans("programs: inputs with all bits set", [] {
    if (!runs_programs()) return;
    const Stack stack({}, {{}});
    const auto y = stack.run({Buffer<float>(256).read()}, true)[0];
    expect("they give NaN", std::all_of(y.begin(), y.end(), [](float x) { return std::isnan(x); }));
});

#ifdef QN_EMULATED
const Check passes("programs: weights that take several passes",
                   [] { check_stack("wide rows", {2048, 2, 6, 4, 8, 2, 256, 256}, {{kQ8}}, {6}); });
#else
constexpr Shape k80B{2048, 16, 32, 4, 512, 10, 512, 512};
const Types kLight{kQ4, kQ4, kF32, kQ4, kQ4, kQ4, kQ4}, kHeavy{kQ6, kQ4, kF32, kQ4, kQ4, kQ6, kQ4},
    kLowBit{kQ8, kQ8, kF32, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ3_XXS, GGML_TYPE_Q3_K, kQ8};

const Check full_size("programs: full size",
                      [] { check_stack("80B", k80B, {kLight, kHeavy, kLowBit}, {18}, 3); });

// Two programs that each got some of the multiprocessors would wait for ever.
const Check streams("programs: streams that compete", [] {
    if (!runs_programs()) return;
    Types unlike;
    unlike.up = kQ6;
    const std::vector<Types> layers{{}, unlike, {}};
    const Stack stacks[] = {{{}, layers}, {{}, layers}, {{}, layers}};
    std::vector<std::pair<Stream, GraphExec>> runs;
    for (const Stack& stack : stacks) {
        Stream stream = make_stream();
        GraphExec steps = capture(stream.get(), [&] {
            for (int i = 0; i < 8; ++i) stack.step(true, stream.get());
        });
        runs.emplace_back(std::move(stream), std::move(steps));
    }
    check(cudaDeviceSynchronize(), "fill the stacks");
    for (int i = 0; i < 50; ++i) {
        for (const auto& [stream, steps] : runs)
            check(cudaGraphLaunch(steps.get(), stream.get()), "launch the steps");
    }
    expect("they all end", cudaDeviceSynchronize() == cudaSuccess);
});

const Benchmark layers("programs: layers of one token", [] {
    constexpr int kLayers = 4;  // more than L2 holds
    for (const bool is_low_bit : {false, true}) {
        const Types &even = is_low_bit ? kLowBit : kLight, &odd = is_low_bit ? kLowBit : kHeavy;
        const Stack stack(k80B, {even, odd, even, odd});
        for (const bool with_programs : {false, true}) {
            measure(join(kLayers, is_low_bit ? " low-bit" : " Q4_K_M", " layers, ",
                         with_programs ? "as a program" : "a kernel for each op"),
                    12, 0, 0, [&](void* stream, int) { stack.step(with_programs, stream); });
        }
    }
});
#endif

}  // namespace
}  // namespace qn::cuda
