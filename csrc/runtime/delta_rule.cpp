#include "runtime/delta_rule.h"

#include "model/config.h"
#include "ops/portable/delta_forms.h"
#include "runtime/report.h"

namespace qn {
namespace {

std::vector<const Device*> with_cpu(const Device& device) {
    if (device.is_cpu()) return {&cpu_device()};
    return {&device, &cpu_device()};
}

}  // namespace

DeltaHeads checked_heads(const qn_delta_shape& shape) {
    require_count("The number of heads of q and k", shape.n_key_heads, kMaxHeads);
    require_count("The number of heads of v", shape.n_value_heads, kMaxHeads);
    require_count("The width of q and k", shape.key_dim, kMaxHeadDim);
    require_count("The width of v", shape.value_dim, kMaxHeadDim);
    require(shape.n_value_heads % shape.n_key_heads == 0,
            "The value heads must be a multiple of the key heads.");
    return {shape.n_key_heads, shape.n_value_heads, shape.key_dim, shape.value_dim,
            /*tiled=*/false};
}

DeltaRuleProgram::DeltaRuleProgram(const char* device, qn_kernels kernels, int n_threads)
    : found_(find_devices(device).front()), engine_(with_cpu(found_), kernels, n_threads, {}) {}

void DeltaRuleProgram::prepare(const qn_delta_shape& shape, bool backward, void* const* addresses) {
    const DeltaHeads heads = checked_heads(shape);
    require_count("The batch size", shape.n_seqs, backward ? 1 : 1 << 16);
    require_count("The length", shape.n_tokens, (1 << 22) / shape.n_seqs);
    graph_ = {};
    step_ = {shape.n_seqs * shape.n_tokens};
    operands_ = {};
    ctx_ = make_context(operands_.size());

    std::vector<Tensor> own;
    const auto input = [&](qn_delta_operand which, Shape size) {
        operands_[which] =
            ggml_new_tensor_4d(ctx_.get(), GGML_TYPE_F32, size.n0, size.n1, size.n2, size.n3);
        if (!addresses[which]) own.push_back(operands_[which]);
        return operands_[which];
    };
    const Shape keys{heads.key_width(), step_.n_rows}, values{heads.value_width(), step_.n_rows};
    const Shape gates{heads.n_value, step_.n_rows};
    const Shape state{heads.key_dim, heads.value_dim, heads.n_value, shape.n_seqs};
    const DeltaRuleBackward op{
        {heads, input(QN_DELTA_Q, keys), input(QN_DELTA_K, keys), input(QN_DELTA_V, values),
         input(QN_DELTA_G, gates), input(QN_DELTA_BETA, gates), input(QN_DELTA_STATE, state),
         shape.scale},
        backward ? input(QN_DELTA_D_OUT, values) : nullptr,
        backward ? input(QN_DELTA_D_STATE, state) : nullptr};

    if (!own.empty() || !buffer_.get()) {
        buffer_ = {};
        buffer_ = Buffer::zeroed(device(), Buffer::size_for(device().buffer_type(), own) + 1,
                                 "the delta rule");
        buffer_.place(own);
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
        if (operands_[i] && addresses[i]) lend(operands_[i], addresses[i]);
    }

    const size_t max_nodes = backward
                                 ? portable::max_backward_nodes(shape.n_tokens)
                                 : portable::max_delta_rule_nodes(shape.n_seqs, shape.n_tokens);
    const auto describe = [&](Builder& builder, Ops& ops) {
        const auto yield = [&](int which, Tensor result) {
            operands_[which] = deliver(builder, result, addresses[which]);
        };
        if (!backward) return yield(QN_DELTA_OUT, ops.delta_rule(device(), op.rule));
        builder.begin({"delta_rule_backward", "portable", &device()});
        int which = QN_DELTA_D_Q;
        for (Tensor gradient : portable::backward_form(builder, op)) yield(which++, gradient);
    };
    if (!engine_.can_run(*engine_.lower(step_, max_nodes, QN_INSPECT_OFF, describe).builder))
        engine_.drop_cuda_tiers();
    graph_ = engine_.build(step_, max_nodes, QN_INSPECT_OFF, /*is_small=*/false, describe);
}

// ggml cannot wrap foreign memory of a GPU, but asks of a tensor's buffer only which device it is
// on.
void DeltaRuleProgram::lend(Tensor tensor, void* address) const {
    require(device().is_cpu() || device().kind == DeviceKind::cuda, device().name,
            " cannot work on the caller's memory.");
    tensor->buffer = buffer_.get();
    tensor->data = address;
}

Tensor DeltaRuleProgram::deliver(Builder& builder, Tensor result, void* address) const {
    if (!address) return keep(result);
    const bool is_kernel = result->op == GGML_OP_CUSTOM;
    Tensor place = is_kernel ? result : ggml_dup_tensor(builder.ctx(), result);
    lend(place, address);
    return is_kernel ? result : builder.emit(ggml_cpy(builder.ctx(), result, place));
}

Tensor DeltaRuleProgram::operand(qn_delta_operand which) const {
    require(graph_.can_run() && size_t(which) < operands_.size() && operands_[which],
            "There is no operand ", int(which), '.');
    return operands_[which];
}

void DeltaRuleProgram::write(qn_delta_operand which, const float* data, size_t count) {
    require(operand(which)->op == GGML_OP_NONE && count == size_t(ggml_nelements(operand(which))),
            "Operand ", int(which), " does not take ", count, " values.");
    ggml_backend_tensor_set(operand(which), data, 0, count * sizeof(float));
}

void DeltaRuleProgram::read(qn_delta_operand which, float* data, size_t count) const {
    read_rows(operand(which), data, count);
}

void DeltaRuleProgram::run(int repeats) {
    require(graph_.can_run(), "The delta rule has not been prepared.");
    for (int i = 0; i < repeats; ++i) graph_.run();
}

std::string DeltaRuleProgram::report() const {
    return qn::report(engine_, graph_.can_run() ? &graph_ : nullptr,
                      [](const Device&) { return size_t(0); });
}

}  // namespace qn
