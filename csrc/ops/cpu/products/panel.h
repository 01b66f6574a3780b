// The product with several tokens.
//
// A panel is two strips of kLanes rows, and a stretch of their columns. It is unpacked into the L1
// cache with one row in each lane, and then multiplied by every token. So a weight is unpacked once
// however many tokens there are, scales are decoded for kLanes rows at a time, and no sum ever
// crosses lanes.
#pragma once

#include "ops/cpu/ints.h"
#include "ops/cpu/products/product.h"

namespace qn::cpu::QN_ISA {

inline constexpr int kStrips = 2, kPanelRows = kStrips * kLanes;

inline constexpr int kCacheLine = 64;

// The same block of each of a strip's rows.
struct Blocks {
    const char* first;
    size_t stride;

    QN_INLINE Columns operator[](int byte) const { return columns(first + byte, stride); }
};

// A panel reads its rows side by side, which the hardware does not foresee. So the next panel is
// fetched from front to back, a few lines at a time, evenly over the work on this one.
struct Prefetcher {
    uintptr_t at;
    size_t step;

    // For a panel. With 16 lanes the next one would not fit the first-level cache beside this one.
    template <int kLines>
    QN_INLINE void advance() {
        advance_to<kLines, (kLanes > 8)>();
    }

    template <int kLines, bool kFar>
    QN_INLINE void advance_to() {
        QN_UNROLL
        for (int i = 0; i < kLines; ++i) {
            const auto* line = reinterpret_cast<const void*>(at + i * kCacheLine);
            kFar ? prefetch_far(line) : prefetch(line);
        }
        at += step;
    }
};

// The cache lines that hold 32 columns of a strip.
constexpr int strip_lines(size_t span_bytes) {
    return int((span_bytes * kLanes + 8 * kCacheLine - 1) / (8 * kCacheLine));
}

// Lines that a tile asks for after each 32 columns.
inline constexpr int kTileLines = kLanes == 8 ? 2 : 1;

using Sums = Floats[kStrips];  // of one token

template <int kTokens, class Function>
QN_INLINE void each_sum(Function f) {
    QN_UNROLL
    for (int i = 0; i < kTokens * kStrips; ++i) f(i / kStrips, i % kStrips);
}

// One tile's part in a panel.
struct Tile {
    const Token* tokens;
    int n_tokens;
    size_t offset;  // of the panel's columns in the tokens' activations
    int width;
    Sums* sums;
};

// Calls the Method's multiply_tile that was compiled for the tile's number of tokens.
template <class Method, int kTokens = Method::kTileTokens>
QN_INLINE void by_token_count(const typename Method::Strip* panel, const Tile& tile,
                              Prefetcher& ahead) {
    if (tile.n_tokens == kTokens)
        return Method::template multiply_tile<kTokens>(panel, tile, ahead);
    if constexpr (kTokens > 1) by_token_count<Method, kTokens - 1>(panel, tile, ahead);
}

QN_INLINE void prefetch_results(const Tile& tile, int last_row) {
    for (const Token* token = tile.tokens; token < tile.tokens + tile.n_tokens; ++token) {
        for (int back = 0; back < kPanelRows && back <= last_row;
             back += kCacheLine / sizeof(float)) {
            prefetch(token->y + last_row - back);
            if (token->base) prefetch(token->base + last_row - back);
        }
    }
}

QN_INLINE void write_strip(const Token& token, int row, int n_rows, Floats sums) {
    const Floats base = token.base ? load_first(token.base + row, n_rows - row) : zero();
    store_first(token.y + row, fma(splat(token.factor), sums, base), n_rows - row);
}

// An Unpacker has a Method, and
//   size(n)      the bytes of n weights
//   unpack(blocks, width, codebooks, strip, ahead)      which advances `ahead` once for 32 columns
// A Method has a Strip of kWidth columns, takes up to kTileTokens at once, and has
//   offset(column, span_stride)      of that column in a token's activations
//   multiply(panel, tile, ahead)      which adds to the sums, and advances likewise
template <class Unpacker>
void multiply_panels(const Product& p, int first_row) {
    using Method = typename Unpacker::Method;
    constexpr int kWidth = Method::kWidth;
    typename Method::Strip panel[kStrips];
    Sums sums[kMaxTokens];
    char padded[kPanelRows][Unpacker::size(kWidth)];

    const int n_tiles = (p.n_tokens + Method::kTileTokens - 1) / Method::kTileTokens;
    const int tile_tokens = p.n_tokens / n_tiles, n_larger = p.n_tokens % n_tiles;

    // Bytes to prefetch at each advance.
    const size_t due = (Unpacker::size(kSpan) * kPanelRows + 7) / 8;
    const size_t even = due / (kStrips + n_tiles);
    const size_t tile_step = even < kTileLines * kCacheLine ? even : kTileLines * kCacheLine;
    const size_t strip_step = (due - n_tiles * tile_step + kStrips - 1) / kStrips;

    for (int row = first_row; row < p.n_rows; row += kPanelRows) {
        const char* weights = p.weights + row * p.row_bytes;
        const int n_rows = p.n_rows - row;
        const int last_row = (n_rows < kPanelRows ? p.n_rows : row + kPanelRows) - 1;
        const char* next = n_rows > kPanelRows ? weights + kPanelRows * p.row_bytes : p.next;
        Prefetcher ahead{reinterpret_cast<uintptr_t>(next ? next : weights), 0};
        if (n_rows < kPanelRows) std::memset(padded, 0, sizeof padded);
        for (int t = 0; t < p.n_tokens; ++t) sums[t][0] = sums[t][1] = zero();

        for (int column = 0; column < p.n_in; column += kWidth) {
            const int width = p.n_in - column < kWidth ? p.n_in - column : kWidth;
            Blocks blocks{weights + Unpacker::size(column), p.row_bytes};
            if (n_rows < kPanelRows) {
                for (int r = 0; r < n_rows; ++r) {
                    std::memcpy(padded[r], blocks.first + r * p.row_bytes, Unpacker::size(width));
                }
                blocks = {padded[0], sizeof padded[0]};
            }
            ahead.step = strip_step;
            for (int s = 0; s < kStrips; ++s) {
                Unpacker::unpack({blocks.first + s * kLanes * blocks.stride, blocks.stride}, width,
                                 *p.codebooks, panel[s], ahead);
            }

            ahead.step = tile_step;
            Tile tile{p.tokens, 0, Method::offset(column, p.span_stride), width, sums};
            for (int i = 0; i < n_tiles; ++i) {
                tile.n_tokens = tile_tokens + (i < n_larger);
                if (column + width == p.n_in) prefetch_results(tile, last_row);
                Method::multiply(panel, tile, ahead);
                tile.tokens += tile.n_tokens;
                tile.sums += tile.n_tokens;
            }
        }
        for (int t = 0; t < p.n_tokens; ++t) {
            write_strip(p.tokens[t], row, p.n_rows, sums[t][0]);
            if (n_rows > kLanes) write_strip(p.tokens[t], row + kLanes, p.n_rows, sums[t][1]);
        }
    }
}

}  // namespace qn::cpu::QN_ISA
