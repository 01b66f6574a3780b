// What a graph leaves behind besides its nodes: its work, for the profile, and traced results.
#pragma once

#include <map>
#include <string>

#include "ops/ops.h"

namespace qn {

struct Work {
    double bytes = 0;
    double flops = 0;
};

class Notes final : public Observer {
public:
    Notes() = default;
    Notes(const Step& step, bool is_tracing)
        : n_spans_(step.spans.size()), is_tracing_(is_tracing) {}

    void note(const char* phase, AnyOp op) override;
    void trace(const std::string& name, Tensor result) override;

    std::map<std::string, Work> work;  // by phase
    std::map<std::string, Tensor> traced;

private:
    struct Counter;

    size_t n_spans_ = 0;
    bool is_tracing_ = false;
};

}  // namespace qn
