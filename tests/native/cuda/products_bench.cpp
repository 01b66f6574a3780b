// The products of a delta layer, over enough layers that no weight is still in L2.
#include "random_matrix.h"

namespace qn::cuda {
namespace {

using namespace test;

constexpr int kMaxTokens = 4096;
constexpr ggml_type kQ4 = GGML_TYPE_Q4_K, kQ6 = GGML_TYPE_Q6_K, kQ8 = GGML_TYPE_Q8_0,
                    kF32 = GGML_TYPE_F32;

struct Model {
    const char* name;
    int n_layers, n_embd, n_value_heads, n_vocab;
    int width, n_experts, n_used;  // of the feed-forward

    int values() const { return 128 * n_value_heads; }
};

constexpr Model k80B{"80B", 48, 2048, 32, 151936, 512, 512, 10};
constexpr Model k35B{"35B", 40, 2048, 32, 248320, 512, 256, 8};
constexpr Model k27B{"27B", 8, 5120, 48, 248320, 17408, 0, 0};

struct Mix {
    const char* name;
    ggml_type qkv, dense, gate, down, shared_gate, shared_down;
};

constexpr Mix kMixes[] = {{"Q4_K", kQ4, kQ4, kQ4, kQ4, kQ4, kQ4},
                          {"Q4_K and Q6_K", kQ6, kQ4, kQ4, kQ6, kQ4, kQ6},
                          {"low-bit", kQ8, kQ8, GGML_TYPE_IQ3_XXS, GGML_TYPE_Q3_K, kQ8, kQ8}};

struct Step {
    const char* name;
    double bytes, flops;
    std::function<void(void* stream, int layer)> run;
};

struct Mlps {
    Mlps(const Model& m, ggml_type gate_type, ggml_type down_type, int count)
        : gate(gate_type, m.n_embd, m.width, count),
          up(gate_type, m.n_embd, m.width, count),
          down(down_type, m.width, m.n_embd, count) {}

    double bytes() const { return 2 * gate.expert_bytes() + down.expert_bytes(); }

    RandomMatrix gate, up, down;
};

class Layers {
public:
    Layers(const Model& m, const Mix& t)
        : model(m),
          name(join(m.name, ", ", t.name)),
          qkv_(t.qkv, m.n_embd, 4096 + m.values(), m.n_layers),
          z_(t.dense, m.n_embd, m.values(), m.n_layers),
          gates_(t.dense, m.n_embd, 2 * m.n_value_heads, m.n_layers),
          out_(t.dense, m.values(), m.n_embd, m.n_layers),
          router_(kF32, m.n_embd, m.n_experts, m.n_layers),
          shared_gate_(kF32, m.n_embd, 1, m.n_layers),
          output_(kQ6, m.n_embd, m.n_vocab, 1),
          shared_(m, t.shared_gate, t.shared_down, m.n_layers),
          routed_(m, t.gate, t.down, 2 * m.n_experts),
          books_(codebooks_for({routed_.gate.matrix(), routed_.down.matrix()})) {}

    std::vector<Step> steps(int n) const {
        std::vector<Step> steps{projection("norm_project", n, {&qkv_, &z_, &gates_}),
                                projection("project_add", n, {&out_}, true)};
        if (model.n_experts) {
            steps.push_back(projection("route", n, {&router_, &shared_gate_}));
            steps.push_back(experts(n));
        } else {
            steps.push_back(gated(n));
            steps.push_back(projection("down", n, {&shared_.down}, true));
        }
        return steps;
    }

    Step logits(int n) const { return projection("logits", n, {&output_}); }

    const Model model;
    const std::string name;

private:
    ProductInput input(int n, int layer) const {
        return {{x_.data(), model.n_embd}, n, norms_.data() + layer * model.n_embd, 1e-6f, books_};
    }

    Step projection(const char* name, int n, const std::vector<const RandomMatrix*>& weights,
                    bool adds = false) const {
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
            if (adds) p.input.norm = nullptr, p.residual = {x_.data(), model.n_embd};
            p.input.x.stride = p.matrices[0].n_in;
            launch_projection(p, workspace_.data(), stream);
        };
        return step;
    }

    Step gated(int n) const {
        const auto run = [=](void* stream, int layer) {
            GatedProjection p;
            p.input = input(n, layer), p.y = {y_.data(), model.width};
            p.n_matrices = 2;
            p.matrices[0] = shared_.gate.matrix(layer), p.matrices[1] = shared_.up.matrix(layer);
            launch_gated(p, workspace_.data(), stream);
        };
        return {"gated_project", 2 * shared_.gate.expert_bytes(),
                4. * n * model.n_embd * model.width, run};
    }

    Step experts(int n) const {
        const int n_experts = model.n_experts;
        double idle = 1;
        for (int t = 0; t < n; ++t) idle *= 1 - double(model.n_used) / n_experts;
        const auto run = [=](void* stream, int layer) {
            Mixture m;
            m.input = input(n, layer);
            m.logits = m.shared_logit = {x_.data() + layer * 16 * n_experts, n_experts};
            m.n_experts = n_experts, m.n_used = model.n_used;
            const int first = layer % 2 * n_experts;
            m.gate[0] = routed_.gate.matrix(first), m.gate[1] = shared_.gate.matrix(layer);
            m.up[0] = routed_.up.matrix(first), m.up[1] = shared_.up.matrix(layer);
            m.down[0] = routed_.down.matrix(first), m.down[1] = shared_.down.matrix(layer);
            m.residual = m.input.x, m.y = {y_.data(), model.n_embd};
            launch_experts_up(m, workspace_.data(), stream);
            launch_experts_down(m, workspace_.data(), stream);
        };
        return {"experts", shared_.bytes() + routed_.bytes() * n_experts * (1 - idle),
                6. * n * (model.n_used + 1) * model.n_embd * model.width, run};
    }

    RandomMatrix qkv_, z_, gates_, out_, router_, shared_gate_, output_;
    Mlps shared_, routed_;  // a dense feed-forward is the first
    Books books_;
    const size_t n_floats_ = size_t(kMaxTokens) * std::max(model.width, 16384);
    Buffer<float> x_{random_floats(1000003), n_floats_};
    Buffer<float> norms_{random_floats(model.n_layers * model.n_embd, 0.3f, 1)};
    Buffer<float> y_{n_floats_};
    Buffer<uint8_t> workspace_{size_t(1) << 30};
};

Step in_turn(const std::vector<Step>& steps) {
    Step all{"all", 0, 0, [steps](void* stream, int layer) {
                 for (const Step& step : steps) step.run(stream, layer);
             }};
    for (const Step& step : steps) all.bytes += step.bytes, all.flops += step.flops;
    return all;
}

void time_layers(const Model& model) {
    for (const Mix& mix : kMixes) {
        const Layers layers(model, mix);
        for (int n_tokens : {1, 4, 8, 16, 64, 512, kMaxTokens}) {
            const auto time = [&](const Step& step, int n_calls) {
                measure(join(layers.name, ", ", n_tokens, " tokens: ", step.name), n_calls,
                        step.bytes, step.flops, step.run);
            };
            std::vector<Step> steps = layers.steps(n_tokens);
            steps.push_back(in_turn(steps));
            for (const Step& step : steps) time(step, n_tokens > 64 ? 2 : model.n_layers);
            if (n_tokens <= 64 && &mix == kMixes) time(layers.logits(n_tokens), 1);
        }
    }
}

const Benchmark of_80b("products of the 80B model", [] { time_layers(k80B); });
const Benchmark of_35b("products of the 35B model", [] { time_layers(k35B); });
const Benchmark of_27b("products of the 27B model", [] { time_layers(k27B); });

}  // namespace
}  // namespace qn::cuda
