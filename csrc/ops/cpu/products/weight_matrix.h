// Weights, and activations encoded to suit them: by our kernels for the types that have one, and
// by ggml's dot products for the rest.
#pragma once

#include <ggml-cpu.h>

#include <vector>

#include "model/weights.h"
#include "ops/builder.h"
#include "ops/cpu/products/layout.h"
#include "ops/cpu/products/product.h"

namespace qn::cpu {

// The activations of some tokens, in the form that one weight type multiplies.
class Encoded {
public:
    Encoded(const ProductKernel* kernel, ggml_type weight_type, int width, int n_tokens);

    bool same_form(const Encoded& other) const;
    void place(Layout& layout) { region_ = layout.add<char>(bytes_); }

    // Encodes `count` activations, the token's from `first` on, which is a multiple of kSpan.
    void write(char* memory, int token, const float* x, int first, int count) const;

    const char* token(char* memory, int token) const {
        return region_.in(memory) + token * token_stride_;
    }
    size_t span_stride() const { return span_stride_; }

private:
    const ProductKernel* kernel_;
    ggml_type dot_type_;  // without a kernel
    size_t token_stride_, span_stride_, bytes_;
    Region<char> region_;
};

// The forms of one input that some matrices need, each once.
class Input {
public:
    Input(int width, int n_tokens) : width_(width), n_tokens_(n_tokens) {}

    Encoded add_form(const ProductKernel* kernel, ggml_type weight_type, Layout& layout);
    void write(char* memory, int token, const float* x) const;

private:
    int width_, n_tokens_;
    std::vector<Encoded> forms_;
};

// If any of the current op's weights take ggml's dot products, the profile shows that as its tier.
void note_missing_kernels(Builder&, Isa, const std::vector<Tensor>& weights);

class WeightMatrix {
public:
    static bool supports(Tensor weights);
    // Whether a product with a batch of 0 leaves the activations unrounded.
    static bool is_exact(Isa isa, Tensor weights);

    // Adds the form that these weights multiply to `input`. For `batch`, see find_kernel.
    WeightMatrix(Isa isa, Tensor weights, int batch, Input& input, Layout& layout);

    int n_rows() const { return int(weights_->ne[1]); }
    float scale(int expert = 0) const { return scale_of(weights_, expert); }  // for Token::factor
    const Encoded& input() const { return input_; }
    const char* rows(int first, int expert = 0) const { return row<char>(weights_, first, expert); }

    // Multiplies n_rows from `rows` on. The other arguments are as in Product.
    void multiply(const char* rows, int n_rows, const Token* tokens, int n_tokens,
                  const char* next) const;

private:
    Tensor weights_;
    const ProductKernel* kernel_;
    Encoded input_;
};

}  // namespace qn::cpu
