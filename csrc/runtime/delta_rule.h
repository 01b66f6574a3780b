// The delta rule alone. The C interface has the contracts.
#pragma once

#include <array>

#include "qwen3next_delta.h"
#include "runtime/engine.h"

namespace qn {

DeltaHeads checked_heads(const qn_delta_shape& shape);

void run_delta_rule_on_cpu(const qn_delta_shape& shape, const int64_t* offsets, bool normalize,
                           int n_threads, const qn_delta_arrays& operands,
                           const qn_delta_arrays* gradients);

class DeltaRuleProgram {
public:
    DeltaRuleProgram(const char* device, qn_kernels kernels, int n_threads);

    void prepare(const qn_delta_shape& shape, bool backward, void* const* addresses);
    void write(qn_delta_operand which, const float* data, size_t count);
    void read(qn_delta_operand which, float* data, size_t count) const;
    void run(int repeats);
    std::string report() const;
    const Device& device() const { return *engine_.backends().front().device; }

private:
    Tensor operand(qn_delta_operand which) const;
    void lend(Tensor tensor, void* address) const;
    Tensor deliver(Builder& builder, Tensor result, void* address) const;

    Device found_;
    ggml_context_ptr ctx_;
    std::array<Tensor, QN_DELTA_OPERANDS> operands_{};
    Buffer buffer_;
    Step step_;
    Engine engine_;
    Graph graph_;
};

}  // namespace qn
