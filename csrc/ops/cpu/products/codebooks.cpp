#include "ops/cpu/products/codebooks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace qn::cpu {
namespace {

constexpr int kFirstIndex = 2;  // its byte, in the formats with a grid

// A block with a scale of 1 and all else zero, but for what the caller sets.
struct Probe {
    alignas(8) uint8_t block[128] = {0x00, 0x3c};

    std::array<float, kSpan> weights(ggml_type type) const {
        std::array<float, kSpan> values{};
        ggml_get_type_traits(type)->to_float(block, values.data(), ggml_blck_size(type));
        return values;
    }
};

void read_table(ggml_type type, Probe probe, int first_code, int zero, uint8_t (&table)[16]) {
    for (uint8_t code = 0; code < 16; ++code) probe.block[first_code + code] = code;
    const auto weights = probe.weights(type);
    for (int code = 0; code < 16; ++code) table[code] = uint8_t(int(weights[code]) + zero);
}

template <int kEntries>
void read_grid(ggml_type type, float factor, int zero, Grid<kEntries>& grid) {
    constexpr int kFirstNinthBit = 66;
    uint8_t* levels_end = grid.levels;
    for (int index = 0; index < kEntries; ++index) {
        Probe probe;
        probe.block[kFirstIndex] = uint8_t(index);
        probe.block[kFirstNinthBit] = uint8_t(index >> 8);
        const auto weights = probe.weights(type);
        uint8_t entry[4];
        for (int i = 0; i < 4; ++i) {
            entry[i] = uint8_t(int(weights[i] * factor) + zero);
            const uint8_t* level = std::find(grid.levels, levels_end, entry[i]);
            if (level == levels_end) *levels_end++ = entry[i];
            grid.packed[index] |= uint16_t((level - grid.levels) << (i % 2 * 8 + i / 2 * 4));
        }
        std::memcpy(&grid.entries[index], entry, sizeof entry);
    }
}

// `high_byte` holds the first index's bits from the ninth on. With a sign bit a level becomes
// signed_level(level).
template <int kEntries>
void read_octets(ggml_type type, int high_byte, int zero, int (*signed_level)(int),
                 Grid<kEntries, 8>& grid) {
    std::vector<int> levels;
    for (int index = 0; index < kEntries; ++index) {
        Probe probe;
        probe.block[kFirstIndex] = uint8_t(index);
        probe.block[high_byte] = uint8_t(index >> 8);
        const auto weights = probe.weights(type);
        for (int i = 0; i < 8; ++i) {
            const int level = int(weights[i] * 8);
            const size_t code = std::find(levels.begin(), levels.end(), level) - levels.begin();
            if (code == levels.size()) levels.push_back(level);
            grid.entries[index] |= uint32_t(code) << (i % 4 * 8 + i / 4 * 4);
            grid.levels[code] = uint8_t(zero + level);
            grid.levels[8 + code] = uint8_t(zero + signed_level(level));
        }
        grid.packed[index] = uint16_t(grid.entries[index] | grid.entries[index] >> 14);
    }
}

Codebooks read_codebooks() {
    Codebooks books{};
    read_table(GGML_TYPE_IQ4_NL, {}, 2, Codebooks::kIq4Zero, books.iq4);
    read_table(GGML_TYPE_MXFP4, {{128}}, 1, Codebooks::kFp4Zero, books.fp4);
    // IQ3_XXS's smallest group scale is a quarter.
    read_grid(GGML_TYPE_IQ3_XXS, 2, Codebooks::kIq3XxsZero, books.iq3_xxs);
    read_grid(GGML_TYPE_IQ3_S, 1, Codebooks::kIq3SZero, books.iq3_s);
    const auto negated = [](int level) { return -level; };
    read_octets(GGML_TYPE_IQ2_XXS, 3, Codebooks::kIq2Zero, negated, books.iq2_xxs);
    read_octets(GGML_TYPE_IQ2_XS, 3, Codebooks::kIq2Zero, negated, books.iq2_xs);
    read_octets(GGML_TYPE_IQ2_S, 66, Codebooks::kIq2Zero, negated, books.iq2_s);
    // IQ1's sign is that of an eighth added to the weight. IQ1_M has the same grid.
    const auto lowered = [](int level) { return level - 2; };
    read_octets(GGML_TYPE_IQ1_S, 34, Codebooks::kIq1Zero, lowered, books.iq1);
    return books;
}

}  // namespace

const Codebooks& codebooks() {
    static const Codebooks books = read_codebooks();
    return books;
}

}  // namespace qn::cpu
