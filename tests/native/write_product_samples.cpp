// Usage: write_product_samples FILE
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "ops/cpu/products/codebooks.h"
#include "product_samples.h"

namespace {

using qn::test::TypeSamples;

// Random bytes reach codes that no quantiser writes.
void draw_block(TypeSamples& samples, int index, std::mt19937& random) {
    const int n = samples.block;
    char* bytes = samples.bytes[index];
    float* values = samples.values[index];
    const auto too_large = [](float x) { return !(std::abs(x) < 4); };
    const auto large = [](float x) { return std::abs(x) > 0.5f; };
    do {
        std::generate_n(bytes, samples.block_bytes, [&] { return char(random()); });
        ggml_get_type_traits(samples.type)->to_float(bytes, values, n);
    } while (std::any_of(values, values + n, too_large) || std::none_of(values, values + n, large));
}

// Changes one byte after another to make the values' sum as large as it gets, times `sign`.
void climb_to_extreme(TypeSamples& samples, int index, float sign) {
    char* bytes = samples.bytes[index];
    float* values = samples.values[index];
    const auto height = [&] {
        ggml_get_type_traits(samples.type)->to_float(bytes, values, samples.block);
        const bool small =
            std::all_of(values, values + samples.block, [](float x) { return std::abs(x) < 4; });
        return small ? sign * std::accumulate(values, values + samples.block, 0.0f) : -HUGE_VALF;
    };
    bytes[1] = 0x1c;  // where a block begins with its scale, that stays at 2^-8
    for (int round = 0; round < 3; ++round) {
        for (int at = 2; at < samples.block_bytes; ++at) {
            std::pair<float, char> best{-HUGE_VALF, 0};
            for (int byte = 0; byte < 256; ++byte) {
                bytes[at] = char(byte);
                best = std::max(best, {height(), char(byte)});
            }
            bytes[at] = best.second;
        }
    }
    height();
}

void quantize_block(TypeSamples& samples, int index, std::vector<float> values) {
    ggml_quantize_chunk(samples.type, values.data(), samples.bytes[index], 0, 1, samples.block,
                        nullptr);
    if (const auto to_float = ggml_get_type_traits(samples.type)->to_float) {
        to_float(samples.bytes[index], values.data(), samples.block);
    }
    std::copy(values.begin(), values.end(), samples.values[index]);
}

void fill(TypeSamples& samples, ggml_type type) {
    samples.type = type;
    std::snprintf(samples.name, sizeof samples.name, "%s", ggml_type_name(type));
    samples.quantized = ggml_is_quantized(type);
    samples.block = std::max(int(ggml_blck_size(type)), qn::cpu::kWidthUnit);
    samples.block_bytes = int(ggml_row_size(type, samples.block));

    std::mt19937 random(type);
    std::normal_distribution<float> normal;
    // The quantisers of the grids of eight take seconds to set up.
    const bool has_octets = samples.block_bytes < int(ggml_type_size(GGML_TYPE_Q2_K)) &&
                            samples.block == qn::cpu::kSpan;
    for (int i = 0; i < TypeSamples::kCount; ++i) {
        if (has_octets) {
            i < 2 ? climb_to_extreme(samples, i, i == 0 ? 1 : -1) : draw_block(samples, i, random);
            continue;
        }
        std::vector<float> values(samples.block, 1);
        if (i == 1) {
            // A quantiser gives the other extreme code to all but the first of each group.
            for (int j = 0; j < samples.block; j += 16) values[j] = -1.001f;
        } else if (i > 1) {
            std::generate(values.begin(), values.end(), [&] { return normal(random); });
        }
        const bool drawn = i > 1 && samples.quantized && i % 4 != 0;
        drawn ? draw_block(samples, i, random) : quantize_block(samples, i, values);
    }
}

}  // namespace

int main(int argc, char** argv) {
    const auto samples = std::make_unique<qn::test::ProductSamples>();
    samples->codebooks = qn::cpu::codebooks();
    for (ggml_type type : {GGML_TYPE_F32,    GGML_TYPE_F16,     GGML_TYPE_BF16,  GGML_TYPE_Q2_K,
                           GGML_TYPE_Q3_K,   GGML_TYPE_Q4_K,    GGML_TYPE_Q5_K,  GGML_TYPE_Q6_K,
                           GGML_TYPE_Q4_0,   GGML_TYPE_Q8_0,    GGML_TYPE_MXFP4, GGML_TYPE_IQ4_NL,
                           GGML_TYPE_IQ4_XS, GGML_TYPE_IQ3_XXS, GGML_TYPE_IQ3_S, GGML_TYPE_Q4_1,
                           GGML_TYPE_Q5_0,   GGML_TYPE_Q5_1,    GGML_TYPE_NVFP4, GGML_TYPE_IQ2_XXS,
                           GGML_TYPE_IQ2_XS, GGML_TYPE_IQ2_S,   GGML_TYPE_IQ1_S, GGML_TYPE_IQ1_M}) {
        fill(samples->types[samples->n_types++], type);
    }
    ggml_quantize_free();
    std::FILE* file = argc == 2 ? std::fopen(argv[1], "wb") : nullptr;
    const bool written = file && std::fwrite(samples.get(), sizeof *samples, 1, file) == 1;
    return written && std::fclose(file) == 0 ? 0 : 1;
}
