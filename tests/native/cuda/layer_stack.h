// A few tokens' way through some layers, for the programs' checks and benchmarks.
#pragma once

#include <deque>

#include "ops/cuda/counters.h"
#include "ops/cuda/program/program.h"
#include "random_matrix.h"

namespace qn::test {

inline constexpr ggml_type kQ4 = GGML_TYPE_Q4_K, kQ6 = GGML_TYPE_Q6_K, kQ8 = GGML_TYPE_Q8_0,
                           kF32 = GGML_TYPE_F32;

struct LayerTypes {
    ggml_type qkv = kQ6, dense = kQ4, router = kF32;
    ggml_type gate = kQ4, up = kQ4, down = kQ6, shared = kQ8;
};

// Without experts the feed-forward is dense, and `width` wide.
struct LayerShape {
    int n_embd = 256, n_key = 1, n_value = 2;
    int n_experts = 8, n_used = 2, width = 256, shared_width = 256;
    bool tiled = false;
};

inline constexpr LayerShape k4B{2560, 16, 32, 0, 0, 9216}, k9B{4096, 16, 32, 0, 0, 12288},
    k27B{5120, 16, 48, 0, 0, 17408}, k35B{2048, 16, 32, 256, 8, 512, 512},
    k80B{2048, 16, 32, 512, 10, 512, 512}, k122B{3072, 16, 64, 256, 8, 1024, 1024},
    k397B{4096, 16, 64, 512, 10, 1024, 1024};

// Q4_K_M's two kinds of layer, and one of a low-bit file.
inline constexpr LayerTypes kLight{kQ4, kQ4, kF32, kQ4, kQ4, kQ4, kQ4},
    kHeavy{kQ6, kQ4, kF32, kQ4, kQ4, kQ6, kQ4},
    kLowBit{kQ8, kQ8, kF32, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ3_XXS, GGML_TYPE_Q3_K, kQ8};

struct SpanShape {
    int n_tokens = 1;
    bool is_tentative = false;
};

// Span i belongs to sequence i.
using StepShape = std::vector<SpanShape>;

inline int n_rows(const StepShape& spans) {
    int count = 0;
    for (const SpanShape& span : spans) count += span.n_tokens;
    return count;
}

// Delta layers whose activations take turns in the same few buffers, and an output layer if there
// is a vocabulary.
class LayerStack {
public:
    LayerStack(const LayerShape& shape, const std::vector<LayerTypes>& layers, int n_vocab = 0);

    size_t n_ops() const { return ops_.size(); }
    double weight_bytes() const { return weight_bytes_; }  // that a token reads

    // At first a step is a lone token.
    void set_step(const StepShape& spans, int first_sequence = 0);

    // Returns the number of ops in each program.
    std::vector<size_t> step(bool with_programs, void* stream = nullptr,
                             uint64_t* stamps = nullptr) const;

    // The results of all tokens, of their last delta net and of any output layer, and the states
    // once all is committed. Without programs the tokens go one by one, with a kernel for each op.
    std::vector<std::vector<float>> run(const std::vector<float>& tokens, const StepShape& spans,
                                        bool with_programs);

private:
    using Rows = cuda::TokenRows;
    static constexpr int kTokens = cuda::kProgramTokens, kWide = 1 << 15;

    DeltaSpan span_of(int sequence, const SpanShape& shape, int first_row) const;
    void commit(const StepShape& spans) const;
    void launch(const cuda::ProgramOp& op, void* stream) const;
    cuda::Matrix weights(ggml_type type, int n_in, int n_out, int n_experts = 1);
    const float* floats(int n, float deviation, float mean = 0);
    cuda::Projection projection(Rows x, bool normed, const std::vector<cuda::Matrix>& matrices,
                                Rows y, Rows residual = {});
    void add_delta_net(const LayerTypes& t, int layer);
    void add_dense(const LayerTypes& t);
    void add_experts(const LayerTypes& t);

    const LayerShape s_;
    const DeltaLayout layout_;
    const int n_layers_, n_vocab_;
    const std::vector<float> first_state_;
    const Buffer<float> states_, records_, logits_;
    const Buffer<float> x_{random_floats(kTokens * s_.n_embd)}, middle_{x_.size()};
    const Buffer<float> mixed_{size_t(kTokens * layout_.heads.value_width())};
    const Buffer<float> wide_{kTokens * kWide}, workspace_{1 << 22};
    const Buffer<DeltaSpan> table_{kTokens};
    std::deque<RandomMatrix> matrices_;
    std::deque<Buffer<float>> vectors_;
    std::vector<cuda::ProgramOp> ops_;
    double weight_bytes_ = 0;
    int n_spare_ = 0;
    cuda::Counters counters_;
    cuda::Exchange exchange_;
};

}  // namespace qn::test
