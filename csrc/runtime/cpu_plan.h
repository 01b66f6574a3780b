// Runs a graph that lies on the CPU alone, in memory that it shares with others.
#pragma once

#include "runtime/graph_memory.h"

namespace qn {

class CpuPlan final : public Plan {
public:
    CpuPlan(const Backend& cpu, GraphMemory& memory, Builder& builder)
        : cpu_(cpu), memory_(memory), builder_(builder) {
        memory.place_results(builder, cpu.device->buffer_type());
        measured_.assign(builder.phases().size(), {});
        for (const Builder::Node& node : builder.nodes())
            measured_[node.phase].launches += node.kind != Builder::Kind::view;
    }

    void run() override {
        memory_.write_inputs(builder_, {});
        check_step(ggml_backend_graph_compute(cpu_.handle.get(), builder_.graph()));
    }

private:
    const Backend& cpu_;
    GraphMemory& memory_;
    const Builder& builder_;
};

}  // namespace qn
