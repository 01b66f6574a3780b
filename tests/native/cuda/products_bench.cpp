// The products of Qwen3-Next-80B, over enough layers that no weight is still in L2.
#include "random_matrix.h"

namespace qn::cuda {
namespace {

using namespace test;

constexpr int kEmbd = 2048, kQkv = 8192, kValues = 4096, kGates = 64, kVocab = 151936;
constexpr int kExperts = 512, kUsed = 10, kWidth = 512;
constexpr int kLayers = 48, kMaxTokens = 4096;
constexpr ggml_type kQ4 = GGML_TYPE_Q4_K, kQ6 = GGML_TYPE_Q6_K, kQ8 = GGML_TYPE_Q8_0,
                    kF32 = GGML_TYPE_F32;

struct Types {
    ggml_type qkv, dense, gate, down, shared_gate, shared_down;
};

struct Step {
    const char* name;
    double bytes, flops;
    std::function<void(void* stream, int layer)> run;
};

class Layers {
public:
    explicit Layers(const Types& t)
        : qkv_(t.qkv, kEmbd, kQkv, kLayers),
          z_(t.dense, kEmbd, kValues, kLayers),
          gates_(t.dense, kEmbd, kGates, kLayers),
          out_(t.dense, kValues, kEmbd, kLayers),
          router_(kF32, kEmbd, kExperts, kLayers),
          shared_gate_(kF32, kEmbd, 1, kLayers),
          gate_(t.gate, kEmbd, kWidth, kStored),
          up_(t.gate, kEmbd, kWidth, kStored),
          down_(t.down, kWidth, kEmbd, kStored),
          shared_{{t.shared_gate, kEmbd, kWidth, kLayers},
                  {t.shared_gate, kEmbd, kWidth, kLayers},
                  {t.shared_down, kWidth, kEmbd, kLayers}},
          books_(codebooks_for({qkv_.matrix(), z_.matrix(), gate_.matrix(), down_.matrix()})) {}

    std::vector<Step> steps(int n) const {
        return {projection("norm_project", n, {&qkv_, &z_, &gates_}),
                projection("project_add", n, {&out_}),
                projection("route", n, {&router_, &shared_gate_}), experts(n)};
    }

    Step projection(const char* name, int n,
                    const std::vector<const RandomMatrix*>& weights) const {
        Step step{name, 0, 0, {}};
        for (const RandomMatrix* w : weights) {
            step.bytes += w->expert_bytes();
            step.flops += 2. * n * w->matrix().n_in * w->matrix().n_out;
        }
        step.run = [=](void* stream, int layer) {
            Projection p;
            p.input = input(n, layer);
            for (const RandomMatrix* w : weights) {
                p.matrices[p.n_matrices] = w->matrix(layer);
                p.offsets[p.n_matrices++] = int(p.y.stride);
                p.y = {y_.data(), p.y.stride + round_up(w->matrix().n_out, 8)};
            }
            if (weights[0] == &out_) p.input.norm = nullptr, p.residual = {x_.data(), kEmbd};
            p.input.x.stride = p.matrices[0].n_in;
            launch_projection(p, workspace_.data(), stream);
        };
        return step;
    }

private:
    static constexpr int kStored = 2 * kExperts;

    ProductInput input(int n, int layer) const {
        return {{x_.data(), kEmbd}, n, norms_.data() + layer * kEmbd, 1e-6f, books_};
    }

    Step experts(int n) const {
        double idle = 1;
        for (int t = 0; t < n; ++t) idle *= 1 - double(kUsed) / kExperts;
        const double bytes = 2 * gate_.expert_bytes() + down_.expert_bytes();
        const double shared_bytes = 2 * shared_[0].expert_bytes() + shared_[2].expert_bytes();
        const auto run = [=](void* stream, int layer) {
            Mixture m;
            m.input = input(n, layer);
            m.logits = m.shared_logit = {x_.data() + layer * 16 * kExperts, kExperts};
            m.n_experts = kExperts, m.n_used = kUsed;
            const int first = layer % 2 * kExperts;
            m.gate[0] = gate_.matrix(first), m.gate[1] = shared_[0].matrix(layer);
            m.up[0] = up_.matrix(first), m.up[1] = shared_[1].matrix(layer);
            m.down[0] = down_.matrix(first), m.down[1] = shared_[2].matrix(layer);
            m.residual = m.input.x, m.y = {y_.data(), kEmbd};
            launch_experts_up(m, workspace_.data(), stream);
            launch_experts_down(m, workspace_.data(), stream);
        };
        return {"experts", shared_bytes + bytes * kExperts * (1 - idle),
                6. * n * (kUsed + 1) * kEmbd * kWidth, run};
    }

    RandomMatrix qkv_, z_, gates_, out_, router_, shared_gate_, gate_, up_, down_, shared_[3];
    const Codebooks* books_;
    Buffer<float> x_{random_floats(1000003), kMaxTokens * kValues};
    Buffer<float> norms_{random_floats(kLayers * kEmbd, 0.3f, 1)};
    Buffer<float> y_{kMaxTokens * (kQkv + kValues + kGates)};
    Buffer<uint8_t> workspace_{size_t(1) << 29};
};

void time_steps(const std::string& label, const Layers& layers, int n_tokens) {
    const int n_calls = n_tokens > 64 ? 4 : kLayers;
    std::vector<Step> steps = layers.steps(n_tokens);
    Step all{"all four", 0, 0, [steps](void* stream, int layer) {
                 for (const Step& step : steps) step.run(stream, layer);
             }};
    for (const Step& step : steps) all.bytes += step.bytes, all.flops += step.flops;
    steps.push_back(all);
    for (const Step& step : steps) {
        measure(join(label, ", ", n_tokens, " tokens: ", step.name), n_calls, step.bytes,
                step.flops, step.run);
    }
}

const Benchmark layers("products of a layer", [] {
    const std::pair<const char*, Types> mixes[] = {
        {"Q4_K", {kQ4, kQ4, kQ4, kQ4, kQ4, kQ4}},
        {"Q4_K and Q6_K", {kQ6, kQ4, kQ4, kQ6, kQ4, kQ6}},
        {"low-bit", {kQ8, kQ8, GGML_TYPE_IQ3_XXS, GGML_TYPE_Q3_K, kQ8, kQ8}}};
    for (const auto& [name, types] : mixes) {
        const Layers mix(types);
        for (int n_tokens : {1, 4, 16, 512, 4096}) time_steps(name, mix, n_tokens);
    }
});

const Benchmark output("products of the output", [] {
    const Layers layers({kQ4, kQ4, kQ4, kQ4, kQ4, kQ4});
    const RandomMatrix weights(kQ6, kEmbd, kVocab, 2);
    for (int n_tokens : {1, 4, 16}) {
        const Step step = layers.projection("logits", n_tokens, {&weights});
        measure(join(n_tokens, " tokens: logits"), 2, step.bytes, step.flops, step.run);
    }
});

}  // namespace
}  // namespace qn::cuda
