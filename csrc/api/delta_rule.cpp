// The delta rule alone.

#include "runtime/delta_rule.h"
#include "api/handles.h"
#include "base/rpc.h"

using namespace qn;

struct qn_delta_rule {
    DeltaRuleProgram program;
    std::string report{};
};

namespace {

template <class Body>
qn_status on_device(const qn_delta_rule* rule, const Body& body) {
    return guarded_then(body, [&] { require_connected(rule->program.device()); });
}

}  // namespace

qn_status qn_delta_rule_cpu(const qn_delta_shape* shape, const int64_t* offsets, bool normalize,
                            int32_t n_threads, const qn_delta_arrays* operands,
                            const qn_delta_arrays* gradients) {
    return guarded([&] {
        run_delta_rule_on_cpu(*shape, offsets, normalize, n_threads, *operands, gradients);
    });
}

qn_status qn_delta_rule_open(const char* device, qn_kernels kernels, int32_t n_threads,
                             qn_delta_rule** rule) {
    return guarded([&] { *rule = new qn_delta_rule{{device, kernels, n_threads}}; });
}

qn_status qn_delta_rule_prepare(qn_delta_rule* rule, const qn_delta_shape* shape, bool backward,
                                void* const* addresses) {
    return on_device(rule, [&] { rule->program.prepare(*shape, backward, addresses); });
}

void qn_delta_rule_close(qn_delta_rule* rule) { delete rule; }

qn_status qn_delta_rule_write(qn_delta_rule* rule, qn_delta_operand operand, const float* data,
                              size_t count) {
    return on_device(rule, [&] { rule->program.write(operand, data, count); });
}

qn_status qn_delta_rule_read(qn_delta_rule* rule, qn_delta_operand operand, float* data,
                             size_t count) {
    return on_device(rule, [&] { rule->program.read(operand, data, count); });
}

qn_status qn_delta_rule_run(qn_delta_rule* rule, int32_t repeats) {
    return on_device(rule, [&] { rule->program.run(repeats); });
}

qn_status qn_delta_rule_report(qn_delta_rule* rule, const char** json) {
    return guarded([&] { *json = (rule->report = rule->program.report()).c_str(); });
}
