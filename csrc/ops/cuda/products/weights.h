// Weights as the product kernels see them. Plain C++: it can be included without CUDA's headers.
#pragma once

#include <memory>

#include "base/tensor.h"

namespace qn::cuda {

// Kernels walk a row in chunks of this many weights. The last may hold only some of its quarters.
inline constexpr int kChunk = 256;
inline constexpr int kQuarter = kChunk / 4;

// The tables of the formats that have one. Bytes are values, with a bias of 128.
struct alignas(16) Codebooks {
    uint8_t iq4[16], fp4[16];
    uint8_t iq3_xxs[256][4], iq3_s[512][4];
    // The levels of eight weights. Nibble i has weight i's in its low bits, and then weight 4 +
    // i's.
    uint16_t iq2_xxs[256], iq2_xs[512], iq2_s[1024], iq1[2048];
};

// As much of the codebooks on the device as a product needs.
struct Books {
    const Codebooks* data = nullptr;
    int bytes = 0;
};

// On the current GPU.
std::shared_ptr<const Codebooks> upload_codebooks();

// Rows in ggml's layout, followed by 256 readable bytes.
struct Matrix {
    Matrix() = default;
    Matrix(ggml_type type, int n_in, int n_out, const void* data = nullptr,
           int64_t expert_bytes = 0);

    static bool supports(ggml_type type, int64_t n_in, bool is_scaled);

    constexpr int n_chunks() const { return ceil_div(n_in, kChunk); }

    // Rows past the last repeat it.
    constexpr const uint8_t* row(int index) const {
        return data + int64_t(index < n_out ? index : n_out - 1) * row_bytes;
    }

    constexpr const uint8_t* row(int expert, int index) const {
        return row(index) + (places ? places[expert] : expert * expert_bytes);
    }

    constexpr float scale_of(int expert) const { return scales ? scales[expert] : scale; }

    const uint8_t* data = nullptr;
    int64_t expert_bytes = 0;  // from one expert's rows to the next's
    // Unless null, these give each expert's distance from `data`, a multiple of 16 bytes, and its
    // scale.
    const int64_t* places = nullptr;
    const float* scales = nullptr;
    float scale = 1;
    ggml_type type = GGML_TYPE_F32;
    int n_in = 0, n_out = 0;
    int row_bytes = 0;
    // The constants of its format.
    int chunk_bytes = 0, span = 0, pitch = 0;
    int16_t book_bytes = 0;
    bool quantized = false, takes_scale = false;
};

}  // namespace qn::cuda
