#include "layer_stack.h"

#include <cmath>

namespace qn::test {
namespace {

using namespace cuda;

constexpr int kDim = 128, kTaps = 4;
constexpr float kEps = 1e-6f;

}  // namespace

LayerStack::LayerStack(const LayerShape& s, const std::vector<LayerTypes>& layers, int n_vocab)
    : s_(s),
      heads_{s.n_key, s.n_value, kDim, kDim, s.tiled},
      layer_state_((kTaps - 1) * heads_.channels() + heads_.value_width() * kDim),
      first_state_(random_floats(10007, 0.2f)),
      state_(first_state_, layers.size() * layer_state_),
      logits_(n_vocab) {
    for (size_t i = 0; i < layers.size(); ++i) {
        add_delta_net(layers[i], state_.data() + i * layer_state_);
        s.n_experts ? add_experts(layers[i]) : add_dense(layers[i]);
    }
    if (n_vocab == 0) return;
    ops_.push_back(
        {projection(x_.data(), true, {weights(kQ6, s.n_embd, n_vocab)}, logits_.data())});
}

std::vector<size_t> LayerStack::step(bool with_programs, void* stream, uint64_t* stamps) const {
    std::vector<size_t> lengths;
    for (auto op = ops_.begin(); op != ops_.end();) {
        const size_t count =
            with_programs ? launch_program({op, ops_.end()}, exchange_, stamps, stream) : 0;
        if (count) lengths.push_back(count), op += count;
        if (!count) launch(*op++, stream);
    }
    return lengths;
}

std::vector<std::vector<float>> LayerStack::run(const std::vector<std::vector<float>>& tokens,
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
    if (logits_.size()) results.push_back(logits_.read());
    return results;
}

void LayerStack::launch(const ProgramOp& op, void* stream) const {
    void* const room = workspace_.data();
    if (auto* p = std::get_if<Projection>(&op.what)) launch_projection(*p, room, stream);
    if (auto* p = std::get_if<GatedProjection>(&op.what)) launch_gated(*p, room, stream);
    if (auto* net = std::get_if<DeltaArgs>(&op.what)) delta_step(*net, counters_.data(), stream);
    if (auto* m = std::get_if<ExpertsUp>(&op.what)) launch_experts_up(*m, room, stream);
    if (auto* m = std::get_if<ExpertsDown>(&op.what)) launch_experts_down(*m, room, stream);
}

Matrix LayerStack::weights(ggml_type type, int n_in, int n_out, int n_experts) {
    const RandomMatrix& m = matrices_.emplace_back(type, n_in, n_out, n_experts);
    weight_bytes_ += m.expert_bytes() * (n_experts > 1 ? s_.n_used : 1);
    return m.matrix();
}

const float* LayerStack::floats(int n, float deviation, float mean) {
    return vectors_.emplace_back(random_floats(n, deviation, mean)).data();
}

Projection LayerStack::projection(float* x, bool normed, const std::vector<Matrix>& matrices,
                                  float* y, float* residual) {
    Projection p;
    const float* const norm = normed ? floats(matrices[0].n_in, 0.3f, 1) : nullptr;
    p.input = {{x}, 1, norm, kEps, codebooks_for(matrices)};
    int width = 0;
    for (const Matrix& m : matrices) {
        p.matrices[p.n_matrices] = m, p.offsets[p.n_matrices++] = width;
        width += round_up(m.n_out, 8);
    }
    p.residual = {residual}, p.y = {y};
    return p;
}

void LayerStack::add_delta_net(const LayerTypes& t, float* state) {
    const int n_embd = s_.n_embd, channels = heads_.channels(), width = heads_.value_width();
    ops_.push_back({projection(x_.data(), true,
                               {weights(t.qkv, n_embd, channels), weights(t.dense, n_embd, width),
                                weights(t.dense, n_embd, 2 * s_.n_value)},
                               wide_.data())});
    const Rows q{wide_.data()}, z = q.from(channels), beta = z.from(width);
    ops_.push_back(
        {DeltaArgs{heads_,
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
                   {kTaps, floats(channels * kTaps, 0.5f), floats(s_.n_value, 0.05f, -0.2f),
                    floats(s_.n_value, 1), floats(kDim, 0.2f, 1), kEps, state + width * kDim, z}}});
    ops_.push_back({projection(mixed_.data(), false, {weights(t.dense, width, n_embd)},
                               middle_.data(), x_.data())});
}

void LayerStack::add_dense(const LayerTypes& t) {
    const int n_embd = s_.n_embd, width = s_.width;
    ops_.push_back({GatedProjection{
        projection(middle_.data(), true,
                   {weights(t.gate, n_embd, width), weights(t.up, n_embd, width)}, wide_.data())}});
    ops_.push_back({projection(wide_.data(), false, {weights(t.down, width, n_embd)}, x_.data(),
                               middle_.data())});
}

void LayerStack::add_experts(const LayerTypes& t) {
    const int n_embd = s_.n_embd;
    const Projection route = projection(
        middle_.data(), true,
        {weights(t.router, n_embd, s_.n_experts), weights(t.router, n_embd, 1)}, wide_.data());
    ops_.push_back({route});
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

}  // namespace qn::test
