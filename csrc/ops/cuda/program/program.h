// A lone token's ops, many of them in one kernel. Plain C++: it can be included without CUDA's
// headers. docs/internals/cuda.md has the design.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "ops/cuda/delta/delta.h"
#include "ops/cuda/products/products.h"

namespace qn::cuda {

struct ExpertsUp : Mixture {};
struct ExpertsDown : Mixture {};

// Each op of a program reads the result of the one before. Results may reuse the memory of any
// that no later op reads, as they may between kernels.
struct ProgramOp {
    std::variant<Projection, GatedProjection, DeltaArgs, ExpertsUp, ExpertsDown> what;
};

// Device memory through which a program's blocks reach each other. It serves one stream.
class Exchange {
public:
    static constexpr int kFloats = 160 << 10;  // in each of its two halves

    Exchange();
    float* values() const { return memory_.get(); }
    // For each block, the offset of the half that the next program will use.
    int* halves() const { return reinterpret_cast<int*>(values() + 2 * kFloats); }

private:
    std::shared_ptr<float> memory_;
};

// Whether the current GPU runs programs.
bool runs_programs();

// Launches as many of the first ops as one kernel can take, and returns their number: none, if
// they would be no faster than with a kernel each. Op i writes the GPU's clock to stamps[i] as it
// starts, unless that is null.
size_t launch_program(const std::vector<ProgramOp>& ops, const Exchange& exchange, uint64_t* stamps,
                      void* stream);

}  // namespace qn::cuda
