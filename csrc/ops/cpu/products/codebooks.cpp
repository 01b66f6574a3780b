#include "ops/cpu/products/codebooks.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace qn::cpu {
namespace {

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
    constexpr int kFirstIndex = 2, kFirstNinthBit = 66;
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

Codebooks read_codebooks() {
    Codebooks books{};
    read_table(GGML_TYPE_IQ4_NL, {}, 2, Codebooks::kIq4Zero, books.iq4);
    read_table(GGML_TYPE_MXFP4, {{128}}, 1, Codebooks::kFp4Zero, books.fp4);
    // IQ3_XXS's smallest group scale is a quarter.
    read_grid(GGML_TYPE_IQ3_XXS, 2, Codebooks::kIq3XxsZero, books.iq3_xxs);
    read_grid(GGML_TYPE_IQ3_S, 1, Codebooks::kIq3SZero, books.iq3_s);
    return books;
}

}  // namespace

const Codebooks& codebooks() {
    static const Codebooks books = read_codebooks();
    return books;
}

}  // namespace qn::cpu
