// The ops of a few tokens, many of them in one kernel. Plain C++: it can be included without CUDA's
// headers. docs/internals/cuda.md has the design.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "ops/cuda/delta/delta.h"
#include "ops/cuda/products/products.h"

namespace qn::cuda {

inline constexpr int kProgramTokens = kShortSpan;  // the most in a step

// The delta net on a table of spans.
struct ShortSpans : DeltaArgs {
    int n_rows;
    bool is_plain;  // every span is one token, and none is tentative
};

struct ExpertsUp : Mixture {};
struct ExpertsDown : Mixture {};

// Each op of a program reads the result of the one before. Results may reuse the memory of any
// that no later op reads, as they may between kernels.
struct ProgramOp {
    std::variant<Projection, GatedProjection, ShortSpans, ExpertsUp, ExpertsDown> what;
};

// Device memory through which a program's blocks reach each other. It serves one stream. Programs
// take turns with its two halves, and each empties the other.
class Exchange {
public:
    // Of each token in each half. A lone token may take the others' room too.
    static constexpr int kTokenFloats = 128 << 10, kFloats = kProgramTokens * kTokenFloats;

    // What a block leaves for its successor in the next program.
    struct alignas(16) Turnover {
        int half;               // the offset of the one to use
        int n_tokens, n_stale;  // floats of each to empty in the other
    };

    Exchange();
    float* values() const { return memory_.get(); }
    Turnover* turnovers() const { return reinterpret_cast<Turnover*>(values() + 2 * kFloats); }

private:
    std::shared_ptr<float> memory_;
};

// Whether the current GPU grants a program all of its multiprocessors at once. One that is divided
// among processes may not.
bool runs_programs();

// Launches as many of the first ops as one kernel can take, and returns their number: none, if
// they would be no faster than with a kernel each. Op i writes the GPU's clock to stamps[i] as it
// starts, unless that is null. It leaves `n_spare` multiprocessors idle.
size_t launch_program(const std::vector<ProgramOp>& ops, int n_spare, const Exchange& exchange,
                      uint64_t* stamps, void* stream);

}  // namespace qn::cuda
