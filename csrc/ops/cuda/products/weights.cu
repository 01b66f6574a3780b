#include "ops/cuda/products/weights.h"

#include <cmath>
#include <cstring>
#include <initializer_list>

#include "ops/cuda/launch.h"
#include "ops/cuda/products/formats.cuh"

namespace qn::cuda {
namespace {

struct Byte {
    int offset, value;
};

// The first `count` weights, biased, of a block that is zero but for `bytes`, over `scale`.
void probe(ggml_type type, std::initializer_list<Byte> bytes, float scale, uint8_t* values,
           int count) {
    alignas(16) uint8_t block[kChunk] = {};
    float weights[kChunk];
    for (const Byte& byte : bytes) block[byte.offset] = uint8_t(byte.value);
    ggml_get_type_traits(type)->to_float(block, weights, ggml_blck_size(type));
    for (int i = 0; i < count; ++i) values[i] = uint8_t(128 + std::lround(weights[i] / scale));
}

// The first eight weights of such a block, in eighths, as levels that lie `step` apart from
// `least`.
uint16_t probe_octet(ggml_type type, std::initializer_list<Byte> bytes, int least, int step) {
    uint8_t values[8];
    probe(type, bytes, 0.125f, values, 8);
    int entry = 0;
    for (int i = 0; i < 8; ++i)
        entry |= (values[i] - 128 - least) / step << (i % 4 * 4 + i / 4 * 2);
    return uint16_t(entry);
}

// Reads the tables off ggml, by having it decode blocks that hold each index.
Codebooks probe_codebooks() {
    constexpr Byte kHalfOne{1, 0x3c}, kExponentOne{0, 128};
    Codebooks books{};
    for (int i = 0; i < 16; ++i) {
        probe(GGML_TYPE_IQ4_NL, {kHalfOne, {2, i}}, 1, &books.iq4[i], 1);
        probe(GGML_TYPE_MXFP4, {kExponentOne, {1, i}}, 1, &books.fp4[i], 1);
    }
    for (int i = 0; i < 256; ++i) {
        probe(GGML_TYPE_IQ3_XXS, {kHalfOne, {2, i}}, 0.25f, books.iq3_xxs[i], 4);
    }
    for (int i = 0; i < 512; ++i) {
        probe(GGML_TYPE_IQ3_S, {kHalfOne, {2, i % 256}, {66, i / 256}}, 1, books.iq3_s[i], 4);
    }
    for (int i = 0; i < 2048; ++i) {
        const Byte low{2, i % 256};
        const auto iq2 = [&](ggml_type type, int upper_at) {
            return probe_octet(type, {kHalfOne, low, {upper_at, i / 256}}, 8, 17);
        };
        if (i < 256) books.iq2_xxs[i] = iq2(GGML_TYPE_IQ2_XXS, 3);
        if (i < 512) books.iq2_xs[i] = iq2(GGML_TYPE_IQ2_XS, 3);
        if (i < 1024) books.iq2_s[i] = iq2(GGML_TYPE_IQ2_S, 66);
        books.iq1[i] = probe_octet(GGML_TYPE_IQ1_S, {kHalfOne, low, {34, i / 256}}, -7, 8);
    }
    return books;
}

}  // namespace

std::shared_ptr<const Codebooks> upload_codebooks() {
    static const Codebooks books = probe_codebooks();
    void* memory = nullptr;
    check(cudaMalloc(&memory, sizeof(books)), "allocate the codebooks");
    const std::shared_ptr<Codebooks> copy(static_cast<Codebooks*>(memory), cudaFree);
    check(cudaMemcpy(memory, &books, sizeof(books), cudaMemcpyDefault), "upload the codebooks");
    // The copy may still be under way, and kernels run on streams that do not wait for it.
    // Waiting for the whole device would fail while another session captures a step.
    check(cudaStreamSynchronize(nullptr), "upload the codebooks");
    return copy;
}

bool Matrix::supports(ggml_type type, int64_t n_in, bool is_scaled) {
    const Matrix format(type, 0, 0);
    return n_in > 0 && n_in % kQuarter == 0 && format.pitch > 0 &&
           (format.takes_scale || !is_scaled);
}

Matrix::Matrix(ggml_type type, int n_in, int n_out, const void* data, int64_t expert_bytes)
    : data(static_cast<const uint8_t*>(data)),
      expert_bytes(expert_bytes),
      type(type),
      n_in(n_in),
      n_out(n_out),
      row_bytes(int(ggml_row_size(type, n_in))) {
    const auto adopt = [&](auto format) {
        using F = decltype(format);
        if (type != F::kType) return;
        chunk_bytes = F::kChunkBytes, span = F::kSpan, pitch = F::kPitch;
        book_bytes = F::kBookBytes, quantized = F::kQuantized, takes_scale = F::kTakesScale;
    };
#define QN_CASE(F) adopt(format::F{});
    QN_FORMATS(QN_CASE)
#undef QN_CASE
}

}  // namespace qn::cuda
