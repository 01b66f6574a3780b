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
      layout_{{s.n_key, s.n_value, kDim, kDim, s.tiled}, kTaps},
      n_layers_(int(layers.size())),
      n_vocab_(n_vocab),
      first_state_(random_floats(10007, 0.2f)),
      states_(first_state_, kTokens * n_layers_ * layout_.state_size()),
      records_(kTokens * n_layers_ * layout_.record_size()),
      logits_(kTokens * n_vocab) {
    for (int i = 0; i < n_layers_; ++i) {
        add_delta_net(layers[i], i);
        s.n_experts ? add_experts(layers[i]) : add_dense(layers[i]);
    }
    if (n_vocab > 0) {
        ops_.push_back({projection({x_.data(), s.n_embd}, true, {weights(kQ6, s.n_embd, n_vocab)},
                                   {logits_.data(), n_vocab})});
    }
    set_step({{}});
}

DeltaSpan LayerStack::span_of(int sequence, const SpanShape& shape, int first_row) const {
    float* const records = records_.data() + sequence * n_layers_ * layout_.record_size();
    return {states_.data() + sequence * n_layers_ * layout_.state_size(),
            shape.is_tentative ? records : nullptr, first_row, shape.n_tokens};
}

void LayerStack::set_step(const StepShape& spans, int first_sequence) {
    n_spare_ = n_rows(spans) == 1 ? current_gpu().n_sms / 64 : 0;  // as for two KV heads
    std::vector<DeltaSpan> table;
    int first_row = 0;
    bool is_plain = true;
    for (const SpanShape& shape : spans) {
        table.push_back(span_of(first_sequence + int(table.size()), shape, first_row));
        first_row += shape.n_tokens, is_plain &= shape.n_tokens == 1 && !shape.is_tentative;
    }
    cudaMemcpy(table_.data(), table.data(), table.size() * sizeof(DeltaSpan), cudaMemcpyDefault);
    const auto resize = [&](auto& what) {
        if constexpr (std::is_same_v<decltype(what), ShortSpans&>) {
            what.n_seqs = int(spans.size()), what.n_rows = n_rows(spans), what.is_plain = is_plain;
        } else {
            what.input.n_tokens = n_rows(spans);
        }
    };
    for (ProgramOp& op : ops_) std::visit(resize, op.what);
}

void LayerStack::commit(const StepShape& spans) const {
    for (size_t i = 0; i < spans.size(); ++i) {
        if (spans[i].is_tentative) delta_commit(layout_, n_layers_, table_.data() + i, 1, nullptr);
    }
}

std::vector<size_t> LayerStack::step(bool with_programs, void* stream, uint64_t* stamps) const {
    std::vector<size_t> lengths;
    for (auto op = ops_.begin(); op != ops_.end();) {
        const size_t count =
            with_programs ? launch_program({op, ops_.end()}, n_spare_, exchange_, stamps, stream)
                          : 0;
        if (count) lengths.push_back(count), op += count;
        if (!count) launch(*op++, stream);
    }
    return lengths;
}

std::vector<std::vector<float>> LayerStack::run(const std::vector<float>& tokens,
                                                const StepShape& spans, bool with_programs) {
    const Buffer<float> first(first_state_, states_.size());
    cudaMemcpy(states_.data(), first.data(), first.bytes(), cudaMemcpyDefault);
    std::vector<std::vector<float>> results(n_vocab_ ? 3 : 2);
    const auto advance = [&](int count) {
        const float* const next = &tokens[results[0].size()];
        cudaMemcpy(x_.data(), next, x_.bytes() / kTokens * count, cudaMemcpyDefault);
        step(with_programs);
        for (size_t i = 0; i < results.size(); ++i) {
            const std::vector<float> all = (i == 0 ? x_ : i == 1 ? mixed_ : logits_).read();
            results[i].insert(results[i].end(), &all[0], &all[0] + all.size() / kTokens * count);
        }
    };
    while (results[0].size() < tokens.size()) {
        if (with_programs) {
            set_step(spans), advance(n_rows(spans)), commit(spans);
            continue;
        }
        for (size_t i = 0; i < spans.size(); ++i) {
            set_step({{}}, int(i));
            for (int t = 0; t < spans[i].n_tokens; ++t) advance(1);
        }
    }
    results.push_back(states_.read());
    results.back().resize(spans.size() * n_layers_ * layout_.state_size());
    return results;
}

void LayerStack::launch(const ProgramOp& op, void* stream) const {
    void* const room = workspace_.data();
    if (auto* p = std::get_if<Projection>(&op.what)) launch_projection(*p, room, stream);
    if (auto* p = std::get_if<GatedProjection>(&op.what)) launch_gated(*p, room, stream);
    if (auto* net = std::get_if<ShortSpans>(&op.what))
        (net->is_plain ? delta_step : delta_short_spans)(*net, counters_.data(), stream);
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

Projection LayerStack::projection(Rows x, bool normed, const std::vector<Matrix>& matrices, Rows y,
                                  Rows residual) {
    Projection p;
    const float* const norm = normed ? floats(matrices[0].n_in, 0.3f, 1) : nullptr;
    p.input = {x, 1, norm, kEps, codebooks_for(matrices)};
    int width = 0;
    for (const Matrix& m : matrices) {
        p.matrices[p.n_matrices] = m, p.offsets[p.n_matrices++] = width;
        width += round_up(m.n_out, 8);
    }
    p.residual = residual, p.y = y;
    return p;
}

void LayerStack::add_delta_net(const LayerTypes& t, int layer) {
    const DeltaHeads& heads = layout_.heads;
    const int n_embd = s_.n_embd, channels = heads.channels(), width = heads.value_width();
    const Rows x{x_.data(), n_embd};
    ops_.push_back({projection(x, true,
                               {weights(t.qkv, n_embd, channels), weights(t.dense, n_embd, width),
                                weights(t.dense, n_embd, 2 * s_.n_value)},
                               {wide_.data(), kWide})});
    ShortSpans net{};
    net.heads = heads, net.n_tokens = 1, net.is_net = true;
    net.q = {wide_.data(), kWide};
    net.k = net.q.from(heads.key_width()), net.v = net.k.from(heads.key_width());
    net.beta = net.q.from(channels + width), net.g = net.beta.from(s_.n_value);
    net.scale = 1 / std::sqrt(float(kDim)), net.y = mixed_.data();
    net.net = {kTaps,
               floats(channels * kTaps, 0.5f),
               floats(s_.n_value, 0.05f, -0.2f),
               floats(s_.n_value, 1),
               floats(kDim, 0.2f, 1),
               kEps,
               nullptr,
               net.q.from(channels)};
    net.spans = table_.data();
    net.set_layer({layout_, 0, layer});
    ops_.push_back({net});
    ops_.push_back({projection({mixed_.data(), width}, false, {weights(t.dense, width, n_embd)},
                               {middle_.data(), n_embd}, x)});
}

void LayerStack::add_dense(const LayerTypes& t) {
    const int n_embd = s_.n_embd, width = s_.width;
    const Rows middle{middle_.data(), n_embd}, hidden{wide_.data(), width};
    ops_.push_back({GatedProjection{projection(
        middle, true, {weights(t.gate, n_embd, width), weights(t.up, n_embd, width)}, hidden)}});
    ops_.push_back(
        {projection(hidden, false, {weights(t.down, width, n_embd)}, {x_.data(), n_embd}, middle)});
}

void LayerStack::add_experts(const LayerTypes& t) {
    const int n_embd = s_.n_embd;
    const Projection route =
        projection({middle_.data(), n_embd}, true,
                   {weights(t.router, n_embd, s_.n_experts), weights(t.router, n_embd, 1)},
                   {wide_.data(), 1024});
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
    m.logits = route.y, m.shared_logit = {route.y.data + route.offsets[1], route.y.stride};
    m.n_experts = s_.n_experts, m.n_used = s_.n_used;
    m.residual = m.input.x, m.y = {x_.data(), n_embd};
    ops_.push_back({ExpertsUp{m}}), ops_.push_back({ExpertsDown{m}});
}

}  // namespace qn::test
