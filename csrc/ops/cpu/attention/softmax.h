// A query's softmax over a piece of the context, and how pieces become the result.
#pragma once

#include <math.h>

#include "ops/cpu/attention/kernels.h"
#include "ops/cpu/worker.h"

namespace qn::cpu::QN_ISA {

// Below every real score, and far above a masked one.
inline constexpr float kNoScore = -1e29f;

struct Pieces {
    // At most `most` equal pieces, each a multiple of `unit`.
    Pieces(int context, int most, int unit)
        : context(context),
          length(round_up(ceil_div(context, most), unit)),
          count(ceil_div(context, length)) {}

    int begin(int piece) const { return piece * length; }
    int end(int piece) const { return piece + 1 < count ? begin(piece + 1) : context; }

    int context, length, count;
};

// With weights exp(score - peak): their total, and the weighted sum of the values.
struct Partial {
    static int64_t floats(int dim) { return dim + 16; }

    // Its place among the partial results, when each query has room for `room` pieces.
    Partial(const AttentionArgs& args, int room, int token, int head, int piece)
        : sum(args.partials + ((int64_t(token) * room + piece) * args.heads.n_query + head) *
                                  floats(args.heads.dim)),
          peak(sum[args.heads.dim]),
          total(sum[args.heads.dim + 1]) {}

    float* const sum;
    float &peak, &total;
};

inline size_t partial_bytes(const AttentionArgs& args, int room) {
    return size_t(args.n_seqs) * args.n_tokens * room * args.heads.n_query *
           Partial::floats(args.heads.dim) * sizeof(float);
}

inline float* result_row(const AttentionArgs& args, int token, int head) {
    return args.out + (int64_t(token) * args.heads.n_query + head) * args.heads.dim;
}

inline void write_gated(const AttentionArgs& args, int token, int head, const float* sum,
                        float total) {
    const int dim = args.heads.dim;
    const float* gate = args.q_gate + token * args.q_gate_stride + (2 * head + 1) * dim;
    float* y = result_row(args, token, head);
    for (int i = 0; i < dim; i += kLanes) {
        store(y + i, load(sum + i) * splat(1 / total) * sigmoid(load(gate + i)));
    }
}

inline void merge_pieces(const AttentionArgs& args, int room, int count, int token, int head) {
    [[maybe_unused]] const FlushDenormals flush;
    float peak = kNoScore, total = 0;
    for (int piece = 0; piece < count; ++piece) {
        const Partial partial(args, room, token, head, piece);
        if (partial.peak > peak) peak = partial.peak;
    }
    float* sum = result_row(args, token, head);
    clear(sum, args.heads.dim);
    for (int piece = 0; piece < count; ++piece) {
        const Partial partial(args, room, token, head, piece);
        const float weight = expf(partial.peak - peak);
        total += weight * partial.total;
        add_row(partial.sum, weight, sum, args.heads.dim);
    }
    write_gated(args, token, head, sum, total);
}

}  // namespace qn::cpu::QN_ISA
