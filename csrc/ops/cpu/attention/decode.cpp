// Attention for one token. A task takes all heads over a piece of the context, so it reads the
// cache as two plain streams, and decodes each row in registers for several query heads at once.
#include "ops/cpu/attention/cache.h"
#include "ops/cpu/attention/softmax.h"
#include "ops/cpu/lookahead.h"

namespace qn::cpu::QN_ISA {
namespace {

constexpr int kTile = 16;  // positions
static_assert(kPageTokens % kTile == 0);
constexpr int kHeads = 4;
constexpr int kKeys = kRegisters / 8;
constexpr int kVectors = kRegisters / 8 * kLanes <= kHeadMultiple ? kRegisters / 8 : 2;

int most_pieces(int context) { return context > 16384 ? 64 : context > 4096 ? 32 : 16; }

Pieces pieces_of(const AttentionArgs& args, int seq) {
    const int context = args.positions[seq] + 1;
    return Pieces(context, most_pieces(context), kTile);
}

int room(const AttentionArgs& args) { return most_pieces(args.n_kv); }

// scores[h][j] = q[h] . keys[j], for kHeads heads and kKeys keys.
template <class Block>
QN_INLINE void score(Matrix q, const char* keys, int64_t stride, int dim, Matrix scores) {
    Floats sums[kHeads][kKeys] = {};
    for (int first = 0; first < dim; first += kHeadMultiple, keys += Block::kBytes) {
        for (int i = 0; i < kHeadMultiple; i += kLanes) {
            Floats k[kKeys];
            QN_UNROLL
            for (int j = 0; j < kKeys; ++j) k[j] = Block(keys + j * stride)[i];
            QN_UNROLL
            for (int h = 0; h < kHeads; ++h) {
                const Floats query = in_register(load(q[h] + first + i));
                QN_UNROLL
                for (int j = 0; j < kKeys; ++j) sums[h][j] = fma(query, k[j], sums[h][j]);
            }
        }
    }
    QN_UNROLL
    for (int h = 0; h < kHeads; ++h) {
        QN_UNROLL
        for (int j = 0; j < kKeys; ++j) scores[h][j] = sum_of(sums[h][j]);
    }
}

// sums[h] += weights[h] . values, for kHeads heads and kVectors vectors from `i` on in a block.
template <class Block>
QN_INLINE void gather(Matrix weights, const char* values, int64_t stride, int i, int count,
                      Matrix sums) {
    Floats x[kHeads][kVectors];
    QN_UNROLL
    for (int h = 0; h < kHeads; ++h) {
        QN_UNROLL
        for (int n = 0; n < kVectors; ++n) x[h][n] = load(sums[h] + n * kLanes);
    }
    int j = 0;
    do {
        const Block block(values + j * stride);
        Floats v[kVectors];
        QN_UNROLL
        for (int n = 0; n < kVectors; ++n) v[n] = block[i + n * kLanes];
        QN_UNROLL
        for (int h = 0; h < kHeads; ++h) {
            const Floats weight = splat(weights[h][j]);
            QN_UNROLL
            for (int n = 0; n < kVectors; ++n) x[h][n] = fma(weight, v[n], x[h][n]);
        }
    } while (++j < count);
    QN_UNROLL
    for (int h = 0; h < kHeads; ++h) {
        QN_UNROLL
        for (int n = 0; n < kVectors; ++n) store(sums[h] + n * kLanes, x[h][n]);
    }
}

// Rows are query heads, each KV head's padded to a multiple of kHeads.
class Decode {
public:
    Decode(const AttentionArgs& args, Arena& arena)
        : args_(args),
          dim_(args.heads.dim),
          group_(args.heads.n_query / args.heads.n_kv),
          padded_group_(round_up(group_, kHeads)),
          n_rows_(padded_group_ * args.heads.n_kv),
          q_(arena.matrix(n_rows_, dim_)),
          sums_(arena.matrix(n_rows_, dim_)),
          scores_(arena.floats(padded_group_ * kTile)),
          totals_(arena.floats(n_rows_ * kLanes)),
          peaks_(arena.floats(n_rows_)) {}

    void run(int task) {
        const int seq = task % args_.n_seqs, piece = task / args_.n_seqs;
        const Pieces pieces = pieces_of(args_, seq);
        if (piece >= pieces.count) return;
        clear(q_.data, n_rows_ * q_.stride);
        clear(sums_.data, n_rows_ * sums_.stride);
        clear(totals_, n_rows_ * kLanes);
        for (int head = 0; head < args_.heads.n_query; ++head) {
            scale_row(args_.q + seq * args_.q_stride + head * dim_, 1 / sqrtf(float(dim_)),
                      q_[row_of(head)], dim_);
            peaks_[row_of(head)] = kNoScore;
        }

        for (int first = pieces.begin(piece); first < pieces.end(piece); first += kTile) {
            attend_tile(seq, first, pieces.end(piece));
        }

        for (int head = 0; head < args_.heads.n_query; ++head) {
            const Partial partial(args_, room(args_), seq, head, piece);
            std::memcpy(partial.sum, sums_[row_of(head)], dim_ * sizeof(float));
            partial.peak = peaks_[row_of(head)];
            partial.total = sum_of(load(totals_ + row_of(head) * kLanes));
        }
    }

private:
    int row_of(int head) const { return head / group_ * padded_group_ + head % group_; }
    Matrix scores() const { return {scores_, kTile}; }

    void attend_tile(int seq, int first, int end) {
        const int count = end - first < kTile ? end - first : kTile;
        Lookahead ahead;
        if (first + kTile < end) {
            const HeadRows keys(args_.keys, seq, 0, dim_), values(args_.values, seq, 0, dim_);
            ahead.add(keys[first + kTile], kTile * keys.stride, 0, 1);
            ahead.add(values[first + kTile], kTile * values.stride, 0, 1);
        }
        ahead.pace(n_rows_ / kHeads * (kTile / kKeys + dim_ / kHeadMultiple));

        for (int kv = 0; kv < args_.heads.n_kv; ++kv) {
            const int row = kv * padded_group_;
            const HeadRows keys(args_.keys, seq, kv, dim_), values(args_.values, seq, kv, dim_);
            if (keys.quantized) {
                score_tile<Q8Block>(row, keys[first], keys.stride, count, ahead);
            } else {
                score_tile<F16Block>(row, keys[first], keys.stride, count, ahead);
            }
            for (int h = 0; h < group_; ++h) weigh(row + h, scores()[h], count);
            if (values.quantized) {
                gather_tile<Q8Block>(row, values[first], values.stride, count, ahead);
            } else {
                gather_tile<F16Block>(row, values[first], values.stride, count, ahead);
            }
        }
    }

    // It may score a few rows past the last, which its page always includes.
    template <class Block>
    QN_NOINLINE void score_tile(int row, const char* keys, int64_t stride, int count,
                                Lookahead& ahead) const {
        for (int j = 0; j < count; j += kKeys) {
            for (int h = 0; h < padded_group_; h += kHeads) {
                ahead.fetch();
                score<Block>(q_.from(row + h, 0), keys + j * stride, stride, dim_,
                             scores().from(h, j));
            }
        }
    }

    // Turns a row's scores into weights, first rescaling its sums if the peak rises.
    void weigh(int row, float* scores, int count) const {
        for (int j = count; j < kTile; ++j) scores[j] = 10 * kNoScore;
        Floats highest = load(scores), total = load(totals_ + row * kLanes);
        for (int j = kLanes; j < kTile; j += kLanes) highest = max(highest, load(scores + j));
        if (const float peak = max_of(highest); peak > peaks_[row]) {
            const float factor = expf(peaks_[row] - peak);
            scale_row(sums_[row], factor, sums_[row], dim_);
            total = total * splat(factor);
            peaks_[row] = peak;
        }
        for (int j = 0; j < kTile; j += kLanes) {
            const Floats weights = exp(load(scores + j) - splat(peaks_[row]));
            store(scores + j, weights);
            total = total + weights;
        }
        store(totals_ + row * kLanes, total);
    }

    template <class Block>
    QN_NOINLINE void gather_tile(int row, const char* values, int64_t stride, int count,
                                 Lookahead& ahead) const {
        for (int first = 0; first < dim_; first += kHeadMultiple, values += Block::kBytes) {
            for (int h = 0; h < padded_group_; h += kHeads) {
                ahead.fetch();
                QN_NO_UNROLL
                for (int i = 0; i < kHeadMultiple; i += kVectors * kLanes) {
                    gather<Block>(scores().from(h, 0), values, stride, i, count,
                                  sums_.from(row + h, first + i));
                }
            }
        }
    }

    const AttentionArgs& args_;
    const int dim_, group_, padded_group_, n_rows_;
    const Matrix q_, sums_;
    float *const scores_, *const totals_, *const peaks_;
};

}  // namespace

const AttentionKernel decode_attention_kernel = {
    [](const AttentionArgs& args) { return partial_bytes(args, room(args)); },
    scratch_bytes_of<Decode>,
    [](const AttentionArgs& args) { return args.n_seqs * room(args); },
    run_in<Decode>,
    [](const AttentionArgs& args, int token, int head) {
        merge_pieces(args, room(args), pieces_of(args, token).count, token, head);
    },
};

}  // namespace qn::cpu::QN_ISA
