#include "ops/cpu/products/weight_matrix.h"

#include <algorithm>

#include "ops/cpu/products/codebooks.h"

namespace qn::cpu {
namespace {

const ProductKernel* kernel_for(Isa isa, Tensor weights, int batch) {
    return weights->ne[0] % kWidthUnit == 0 ? find_kernel(isa, weights->type, batch) : nullptr;
}

const ggml_type_traits_cpu& traits(ggml_type type) { return *ggml_get_type_traits_cpu(type); }

void multiply_with_ggml(ggml_type type, const Product& p) {
    const ggml_vec_dot_t dot = traits(type).vec_dot;
    // A block of rows stays in the cache while the tokens pass by.
    constexpr int kBlockRows = 16;
    for (int first = 0; first < p.n_rows; first += kBlockRows) {
        for (const Token* token = p.tokens; token < p.tokens + p.n_tokens; ++token) {
            for (int r = first; r < std::min(first + kBlockRows, p.n_rows); ++r) {
                float sum;
                dot(p.n_in, &sum, 0, p.weights + r * p.row_bytes, 0, token->x, 0, 1);
                token->y[r] = (token->base ? token->base[r] : 0) + token->factor * sum;
            }
        }
    }
}

}  // namespace

Encoded::Encoded(const ProductKernel* kernel, ggml_type weight_type, int width, int n_tokens)
    : kernel_(kernel), dot_type_(traits(weight_type).vec_dot_type) {
    if (kernel) {
        // A panel meets the same span of every token, so those lie together. The odd cache line
        // keeps a token's spans out of each other's cache sets.
        token_stride_ = kernel->span_bytes;
        span_stride_ = round_up<size_t>(n_tokens * token_stride_, 128) + 64;
        bytes_ = ceil_div(width, kSpan) * span_stride_ + kSpareTokens * token_stride_;
    } else {
        span_stride_ = ggml_row_size(dot_type_, kSpan);
        token_stride_ = round_up<size_t>(ggml_row_size(dot_type_, width), 64);
        bytes_ = n_tokens * token_stride_;
    }
}

bool Encoded::same_form(const Encoded& other) const {
    if (kernel_ && other.kernel_) return kernel_->encode == other.kernel_->encode;
    return kernel_ == other.kernel_ && dot_type_ == other.dot_type_;
}

void Encoded::write(char* memory, int token, const float* x, int first, int count) const {
    char* span = region_.in(memory) + token * token_stride_ + first / kSpan * span_stride_;
    if (!kernel_) return traits(dot_type_).from_float(x, span, count);
    for (int i = 0; i < count; i += kSpan, span += span_stride_) {
        kernel_->encode(x + i, std::min(kSpan, count - i), span);
    }
}

Encoded Input::add_form(const ProductKernel* kernel, ggml_type weight_type, Layout& layout) {
    Encoded form(kernel, weight_type, width_, n_tokens_);
    for (const Encoded& known : forms_) {
        if (known.same_form(form)) return known;
    }
    form.place(layout);
    return forms_.emplace_back(form);
}

void Input::write(char* memory, int token, const float* x) const {
    for (const Encoded& form : forms_) form.write(memory, token, x, 0, width_);
}

bool WeightMatrix::supports(Tensor weights) {
    const ggml_type_traits_cpu& own = traits(weights->type);
    const int64_t block = ggml_blck_size(own.vec_dot_type);
    return own.vec_dot && traits(own.vec_dot_type).from_float && kSpan % block == 0 &&
           weights->ne[0] % block == 0;
}

bool WeightMatrix::is_exact(Isa isa, Tensor weights) {
    return kernel_for(isa, weights, 0) ? !ggml_is_quantized(weights->type)
                                       : traits(weights->type).vec_dot_type == GGML_TYPE_F32;
}

void note_missing_kernels(Builder& b, Isa isa, const std::vector<Tensor>& weights) {
    const auto has_kernel = [=](Tensor w) { return kernel_for(isa, w, 0) != nullptr; };
    if (std::all_of(weights.begin(), weights.end(), has_kernel)) return;
    b.begin({b.phases().back().name, "ggml-dot", &b.device()});
}

WeightMatrix::WeightMatrix(Isa isa, Tensor weights, int batch, Input& input, Layout& layout)
    : weights_(weights),
      kernel_(kernel_for(isa, weights, batch)),
      input_(input.add_form(kernel_, weights->type, layout)) {}

void WeightMatrix::multiply(const char* rows, int n_rows, const Token* tokens, int n_tokens,
                            const char* next) const {
    const Product product{rows,   weights_->nb[1], int(weights_->ne[0]), n_rows,      next,
                          tokens, n_tokens,        input_.span_stride(), &codebooks()};
    kernel_ ? kernel_->multiply(product) : multiply_with_ggml(weights_->type, product);
}

}  // namespace qn::cpu
