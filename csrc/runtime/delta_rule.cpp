#include "runtime/delta_rule.h"

#include <climits>

#include "model/config.h"
#include "ops/portable/delta_forms.h"
#include "runtime/report.h"

namespace qn {
namespace {

DeltaHeads checked_heads(const qn_delta_rule_options& o) {
    require_count("The number of key heads", o.n_key_heads, kMaxHeads);
    require_count("The number of value heads", o.n_value_heads, kMaxHeads);
    require_count("The keys' width", o.key_dim, kMaxHeadDim);
    require_count("The values' width", o.value_dim, kMaxHeadDim);
    require_count("The batch size", o.n_seqs, 1 << 16);
    require_count("The length", o.n_tokens, (1 << 22) / o.n_seqs);
    require(o.n_value_heads % o.n_key_heads == 0,
            "The value heads must be a multiple of the key heads.");
    return {o.n_key_heads, o.n_value_heads, o.key_dim, o.value_dim, /*tiled=*/false};
}

std::vector<const Device*> with_cpu(const Device& device) {
    if (device.is_cpu()) return {&cpu_device()};
    return {&device, &cpu_device()};
}

}  // namespace

DeltaRuleProgram::DeltaRuleProgram(const qn_delta_rule_options& options)
    : device_(find_devices(options.device ? options.device : "cpu").front()),
      ctx_(make_context(operands_.size())),
      engine_(with_cpu(device_), options.kernels, options.n_threads, nullptr) {
    const DeltaHeads heads = checked_heads(options);
    const Batch batch{options.n_seqs, options.n_tokens};
    const Device& device = *engine_.backends().front().device;
    const auto rows = [&](int width) {
        return ggml_new_tensor_2d(ctx_.get(), GGML_TYPE_F32, width, batch.size());
    };
    const DeltaRule op{heads,
                       rows(heads.key_width()),
                       rows(heads.key_width()),
                       rows(heads.value_width()),
                       rows(heads.n_value),
                       rows(heads.n_value),
                       ggml_new_tensor_4d(ctx_.get(), GGML_TYPE_F32, heads.key_dim, heads.value_dim,
                                          heads.n_value, batch.n_seqs),
                       options.scale};
    const std::vector<Tensor> inputs{op.q, op.k, op.v, op.g, op.beta, op.state};
    buffer_ =
        Buffer::zeroed(device, Buffer::size_for(device.buffer_type(), inputs), "the delta rule");
    buffer_.place(inputs);
    std::copy(inputs.begin(), inputs.end(), operands_.begin());

    engine_.build(
        batch, portable::max_delta_rule_nodes(batch.n_seqs, batch.n_tokens), QN_INSPECT_OFF,
        [&](Builder&, Ops& ops) { operands_[QN_DELTA_OUT] = keep(ops.delta_rule(device, op)); });
}

Tensor DeltaRuleProgram::operand(qn_delta_operand which) const {
    require(size_t(which) < operands_.size(), "There is no operand ", int(which), '.');
    return operands_[which];
}

void DeltaRuleProgram::write(qn_delta_operand which, const float* data, size_t count) {
    require(which != QN_DELTA_OUT && count == size_t(ggml_nelements(operand(which))), "Operand ",
            int(which), " does not take ", count, " values.");
    ggml_backend_tensor_set(operand(which), data, 0, count * sizeof(float));
}

void DeltaRuleProgram::read(qn_delta_operand which, float* data, size_t count) const {
    read_rows(operand(which), data, count);
}

void DeltaRuleProgram::run(int repeats) {
    for (int i = 0; i < repeats; ++i) engine_.run(nullptr);
}

std::string DeltaRuleProgram::report() const {
    return qn::report(engine_, {}, [](const Device&) { return size_t(0); });
}

}  // namespace qn
