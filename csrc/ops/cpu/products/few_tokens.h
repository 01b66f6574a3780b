// The product with a few tokens, which has no use for a panel and waits mostly for memory.
//
// An Unpacker's multiply_strip(product, blocks, ahead, sums) multiplies a strip's rows by as many
// tokens as there are sums. Those beyond the product's repeat its last.
#pragma once

#include "ops/cpu/products/panel.h"

namespace qn::cpu::QN_ISA {

// Prefetches for one lane after another. Into the first-level cache, which tracks few misses, a
// Zen 4 core fetches little more than half as much.
struct LanePrefetcher {
    uintptr_t at;
    size_t lane_stride;

    template <size_t kBytes>
    QN_INLINE void advance() {
        QN_UNROLL
        for (size_t i = 0; i < kBytes; i += kCacheLine)
            prefetch_far(reinterpret_cast<const void*>(at + i));
        at += lane_stride;
    }
};

// What to prefetch during a strip: for each lane and span, a span's bytes from
// first + lane * lane_stride + span * span_stride.
struct Ahead {
    uintptr_t first;
    size_t lane_stride, span_stride;

    QN_INLINE LanePrefetcher during(int span) const {
        return {first + span * span_stride, lane_stride};
    }
};

template <class Unpacker, int kTokens>
class FewTokens {
public:
    explicit FewTokens(const Product& product) : p(product) {}

    // Returns the number of rows done: all whole strips.
    int multiply() const {
        int lane_rows = p.n_rows / kLanes;
        if (lane_rows % 2 == 0) --lane_rows;  // an even count would put the lanes in one cache set
        int row = 0;
        size_t stream_bytes = 0;
        if constexpr (kTokens == 1) {
            if (lane_rows > 0 && lane_rows * p.row_bytes >= kShortestStream) {
                multiply_streams(lane_rows);
                row = lane_rows * kLanes, stream_bytes = lane_rows * p.row_bytes;
            }
        }
        const int strips_ahead = int((kLead - 1) / (kLanes * p.row_bytes) + 1);
        const int lead = strips_ahead * kLanes < p.n_rows ? strips_ahead * kLanes : p.n_rows;
        for (; row + kLanes <= p.n_rows; row += kLanes) {
            const Blocks blocks{p.weights + row * p.row_bytes, p.row_bytes};
            // After streams the next product is likely to have the same, whose starts are cold.
            const bool ends_streams = stream_bytes && p.next && row + kLanes == p.n_rows;
            const Ahead starts{reinterpret_cast<uintptr_t>(p.next), stream_bytes, kSpanBytes};
            Floats sums[kTokens];
            Unpacker::multiply_strip(p, blocks, ends_streams ? starts : strip_at(row + lead), sums);
            for (int t = 0; t < p.n_tokens; ++t) write_strip(p.tokens[t], row, p.n_rows, sums[t]);
        }
        return row;
    }

private:
    static constexpr size_t kSpanBytes = Unpacker::size(kSpan);
    // Bytes to prefetch ahead: alone, and behind the hardware's prefetcher.
    static constexpr size_t kLead = 8192, kStreamLead = 512;
    static constexpr size_t kShortestStream = 24 << 10;

    // Adjacent rows, which may lie beyond this product, from front to back.
    Ahead strip_at(int row) const {
        const bool beyond = row >= p.n_rows;
        const auto start = reinterpret_cast<uintptr_t>(beyond && p.next ? p.next : p.weights);
        return {start + (beyond ? row - p.n_rows : row) * p.row_bytes, kSpanBytes,
                kLanes * kSpanBytes};
    }

    // Each lane reads consecutive rows of its own. The hardware follows such long streams, and
    // keeps more of their lines in flight than our prefetches can. Only a lone token needs that.
    void multiply_streams(int lane_rows) const {
        const Token& token = *p.tokens;
        for (int i = 0; i < lane_rows; ++i) {
            const Blocks blocks{p.weights + i * p.row_bytes, lane_rows * p.row_bytes};
            const Ahead along{reinterpret_cast<uintptr_t>(blocks.first) + kStreamLead,
                              blocks.stride, kSpanBytes};
            Floats sums[kTokens];
            Unpacker::multiply_strip(
                p, blocks, i + 1 < lane_rows ? along : strip_at(lane_rows * kLanes), sums);
            float lanes[kLanes] = {};
            for (int l = 0; l < kLanes && token.base; ++l) lanes[l] = token.base[l * lane_rows + i];
            store(lanes, fma(splat(token.factor), sums[0], load(lanes)));
            for (int l = 0; l < kLanes; ++l) token.y[l * lane_rows + i] = lanes[l];
        }
    }

    const Product& p;
};

}  // namespace qn::cpu::QN_ISA
