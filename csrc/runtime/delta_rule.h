// The delta rule alone, with its operands on a device.
#pragma once

#include <array>

#include "runtime/engine.h"

namespace qn {

class DeltaRuleProgram {
public:
    explicit DeltaRuleProgram(const qn_delta_rule_options& options);

    void write(qn_delta_operand which, const float* data, size_t count);
    void read(qn_delta_operand which, float* data, size_t count) const;
    void run(int repeats);
    std::string report() const;

private:
    Tensor operand(qn_delta_operand which) const;

    Device device_;
    ggml_context_ptr ctx_;
    std::array<Tensor, QN_DELTA_OUT + 1> operands_{};
    Buffer buffer_;
    Engine engine_;
};

}  // namespace qn
