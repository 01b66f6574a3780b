#include "random_matrix.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

namespace qn::test {
namespace {

constexpr int kDistinctRows = 131, kDistinctBlocks = 256, kSlackBytes = 256;

std::mt19937 generator;

float scale_of(ggml_type type, int expert) {
    return cuda::Matrix(type, 0, 0).takes_scale ? 1e-4f * (1 + 0.25f * float(expert % 3)) : 1;
}

void decode(ggml_type type, const uint8_t* bytes, float* weights, int64_t count) {
    if (type == GGML_TYPE_F32) {
        std::copy_n(reinterpret_cast<const float*>(bytes), count, weights);
    } else {
        ggml_get_type_traits(type)->to_float(bytes, weights, count);
    }
}

// Draws blocks, and keeps those whose scales happen to be sensible.
const std::vector<uint8_t>& block_pool(ggml_type type) {
    static std::map<ggml_type, std::vector<uint8_t>> pools;
    std::vector<uint8_t>& pool = pools[type];
    std::vector<uint8_t> block(ggml_type_size(type));
    std::vector<float> weights(ggml_blck_size(type));
    while (pool.size() < kDistinctBlocks * block.size()) {
        for (uint8_t& byte : block) byte = uint8_t(generator());
        decode(type, block.data(), weights.data(), int64_t(weights.size()));
        double squares = 0;
        for (float w : weights) squares += double(w) * w / double(weights.size());
        squares *= std::pow(scale_of(type, 0), 2);
        if (squares > 1e-4 && squares < 1e-3) pool.insert(pool.end(), block.begin(), block.end());
    }
    return pool;
}

std::vector<uint8_t> random_rows(ggml_type type, int n_in) {
    const std::vector<uint8_t>& pool = block_pool(type);
    const size_t size = ggml_type_size(type);
    std::vector<uint8_t> rows(kDistinctRows * ggml_row_size(type, n_in));
    for (size_t i = 0; i < rows.size(); i += size) {
        std::copy_n(&pool[generator() % kDistinctBlocks * size], size, &rows[i]);
    }
    return rows;
}

}  // namespace

RandomMatrix::RandomMatrix(ggml_type type, int n_in, int n_out, int n_experts)
    : shape_(type, n_in, n_out, nullptr, int64_t(n_out * ggml_row_size(type, n_in))),
      rows_(random_rows(type, n_in)),
      decoded_(kDistinctRows * n_in),
      device_(rows_, n_experts * shape_.expert_bytes + kSlackBytes),
      scales_({scale_of(type, 0), scale_of(type, 1), scale_of(type, 2)}, n_experts) {
    decode(type, rows_.data(), decoded_.data(), int64_t(decoded_.size()));
}

cuda::Matrix RandomMatrix::matrix(int expert) const {
    cuda::Matrix m = shape_;
    m.data = device_.data() + expert * m.expert_bytes;
    m.scale = scale_of(m.type, expert);
    if (m.takes_scale && scales_.size() > 1) m.scales = scales_.data() + expert;
    return m;
}

std::vector<double> RandomMatrix::times(const std::vector<double>& x, int expert) const {
    std::vector<double> y(shape_.n_out);
    for (int r = 0; r < std::min(shape_.n_out, kDistinctRows); ++r) {
        const float* w = &decoded_[(expert * shape_.n_out + r) % kDistinctRows * x.size()];
        double sum = 0;
        for (size_t i = 0; i < x.size(); ++i) sum += w[i] * x[i];
        for (int same = r; same < shape_.n_out; same += kDistinctRows)
            y[same] = sum * scale_of(shape_.type, expert);
    }
    return y;
}

cuda::Books codebooks_for(const std::vector<cuda::Matrix>& matrices) {
    // Never freed: CUDA may be gone by the time that statics are.
    static const auto* books = new auto(cuda::upload_codebooks());
    int bytes = 0;
    for (const cuda::Matrix& m : matrices) bytes = std::max<int>(bytes, m.book_bytes);
    return {books->get(), bytes};
}

}  // namespace qn::test
