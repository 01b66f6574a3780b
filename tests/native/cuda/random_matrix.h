// Weights for the product kernels' checks and benchmarks.
#pragma once

#include "harness.h"
#include "ops/cuda/products/products.h"

namespace qn::test {

// Blocks of random bits, so that every field takes every value, with weights of about 0.02.
// Formats that take scales get them, and another for each expert.
class RandomMatrix {
public:
    RandomMatrix(ggml_type type, int n_in, int n_out, int n_experts = 1);

    // From `expert` on.
    cuda::Matrix matrix(int expert = 0) const;
    double expert_bytes() const { return double(shape_.expert_bytes); }

    // The product with the weights as ggml decodes them.
    std::vector<double> times(const std::vector<double>& x, int expert = 0) const;

private:
    cuda::Matrix shape_;
    std::vector<uint8_t> rows_;  // a prime number of them, which repeat
    std::vector<float> decoded_;
    Buffer<uint8_t> device_;
    Buffer<float> scales_;
};

cuda::Books codebooks_for(const std::vector<cuda::Matrix>& matrices);

}  // namespace qn::test
