// Blocks of each weight type with the values that ggml gives them. They come through a file, so
// that the kernels can be tested on a processor for which there is no ggml.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "ops/cpu/products/product.h"

namespace qn::test {

struct TypeSamples {
    static constexpr int kCount = 96;  // the first two hold the largest values of either sign

    ggml_type type;
    char name[16];
    int block, block_bytes;  // a float type's block is kWidthUnit values
    bool quantized;
    char bytes[kCount][256];
    float values[kCount][cpu::kSpan];
};

struct ProductSamples {
    cpu::Codebooks codebooks;
    int n_types;
    TypeSamples types[32];

    const TypeSamples* begin() const { return types; }
    const TypeSamples* end() const { return types + n_types; }
};

inline std::unique_ptr<const ProductSamples> read_samples(const char* path) {
    auto samples = std::make_unique<ProductSamples>();
    std::FILE* file = std::fopen(path, "rb");
    if (!file || std::fread(samples.get(), sizeof(ProductSamples), 1, file) != 1) {
        std::fprintf(stderr, "Cannot read %s: build the target product_samples.\n", path);
        std::exit(2);
    }
    std::fclose(file);
    return samples;
}

// Activations as a kernel takes them.
class EncodedTokens {
public:
    EncodedTokens(const cpu::ProductKernel& kernel, const std::vector<float>& x, int width)
        : span_bytes_(kernel.span_bytes), span_stride_(x.size() / width * span_bytes_) {
        const size_t n_spans = (width + cpu::kSpan - 1) / cpu::kSpan;
        lines_.resize((n_spans * span_stride_ + cpu::kSpareTokens * span_bytes_) / sizeof(Line) +
                      1);
        char* memory = reinterpret_cast<char*>(lines_.data());
        for (size_t t = 0; t < x.size() / width; ++t) {
            for (int i = 0; i < width; i += cpu::kSpan) {
                kernel.encode(&x[t * width + i], width - i < cpu::kSpan ? width - i : cpu::kSpan,
                              memory + i / cpu::kSpan * span_stride_ + t * span_bytes_);
            }
        }
    }

    const char* token(int t) const {
        return reinterpret_cast<const char*>(lines_.data()) + t * span_bytes_;
    }
    size_t span_stride() const { return span_stride_; }

private:
    struct alignas(64) Line {
        char bytes[64];
    };

    size_t span_bytes_, span_stride_;
    std::vector<Line> lines_;
};

}  // namespace qn::test
