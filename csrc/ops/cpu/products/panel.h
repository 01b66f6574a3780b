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

// Fetches some lines of the next panel for each 32 columns of this one.
struct Prefetcher {
    uintptr_t at;
    size_t step;

    // With 16 lanes the next panel would not fit the first-level cache beside this one.
    QN_INLINE void advance() {
        QN_NO_UNROLL
        for (const uintptr_t end = at + step; at != end; at += kCacheLine) {
            const auto* line = reinterpret_cast<const void*>(at);
            kLanes > 8 ? prefetch_far(line) : prefetch(line);
        }
    }
};

// A panel reads its rows side by side, which the hardware does not foresee. So the next one is
// fetched from front to back, evenly over the work on this one: a burst would stall on the misses
// that a core can have in flight. No line is asked for twice, as that takes up one of those too.
class Pacer {
public:
    // 32 columns of a panel have `bytes`, and the parts of the work on them cost `total` together.
    Pacer(const char* next, size_t bytes, int total)
        : at_(reinterpret_cast<uintptr_t>(next)),
          rate_(int((bytes << kPoint) / kCacheLine) / total + 1) {}

    QN_INLINE Prefetcher for_part(int cost, int width) {
        due_ += cost * rate_;
        const Prefetcher part{at_, size_t(due_ >> kPoint) * kCacheLine};
        due_ &= (1 << kPoint) - 1;
        at_ += part.step * size_t(width / 32);
        return part;
    }

private:
    static constexpr int kPoint = 16;  // fractional bits of the lines due

    uintptr_t at_;
    int rate_, due_ = 0;
};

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
                              Prefetcher ahead) {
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
//   kStripCost      of unpacking a strip, in tokens multiplied by a panel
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

    for (int row = first_row; row < p.n_rows; row += kPanelRows) {
        const char* weights = p.weights + row * p.row_bytes;
        const int n_rows = p.n_rows - row;
        const int last_row = (n_rows < kPanelRows ? p.n_rows : row + kPanelRows) - 1;
        const char* next = n_rows > kPanelRows ? weights + kPanelRows * p.row_bytes : p.next;
        Pacer pacer(next ? next : weights, Unpacker::size(kSpan) * kPanelRows / (kSpan / 32),
                    kStrips * Method::kStripCost + p.n_tokens);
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
            for (int s = 0; s < kStrips; ++s) {
                Unpacker::unpack({blocks.first + s * kLanes * blocks.stride, blocks.stride}, width,
                                 *p.codebooks, panel[s], pacer.for_part(Method::kStripCost, width));
            }

            Tile tile{p.tokens, 0, Method::offset(column, p.span_stride), width, sums};
            for (int i = 0; i < n_tiles; ++i) {
                tile.n_tokens = tile_tokens + (i < n_larger);
                if (column + width == p.n_in) prefetch_results(tile, last_row);
                Method::multiply(panel, tile, pacer.for_part(tile.n_tokens, width));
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
