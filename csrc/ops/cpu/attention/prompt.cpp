// Flash attention for several tokens. Queries run along the vectors, a panel at a time, and keys
// and values are broadcast: so the softmax never crosses lanes, and a tile of the cache is
// converted once for hundreds of queries.
#include "ops/cpu/attention/cache.h"
#include "ops/cpu/attention/softmax.h"
#include "ops/cpu/attention/words.h"
#include "ops/cpu/lookahead.h"

namespace qn::cpu::QN_ISA {
namespace {

constexpr int kTile = 128;  // positions
static_assert(kPageTokens % kTile == 0);
constexpr int kPerWord = Words::kElements;

// Every operand is scaled as far as 16 bits hold it and 31 bits hold its sums. The lengths of a
// query and a key bound their product; the total of a tile's weights and the largest value bound
// theirs.
constexpr float kLargest = 32000, kLength = 46000;
constexpr float kLargestValue = 8000, kTotalWeight = 8 * kLargest;
static_assert(kLength * kLength < 0.99f * 0x1p31f);
static_assert((kTotalWeight + kTile) * kLargestValue < 0x1p31f);
constexpr float kTiny = 1e-30f;

int most_pieces(const AttentionArgs& args) {
    return args.n_tokens >= 128 ? 1 : args.n_tokens <= 8 ? 32 : 256 / args.n_tokens;
}

Pieces pieces_of(const AttentionArgs& args) {
    return Pieces(args.positions[args.n_tokens - 1] + 1, most_pieces(args), kTile);
}

// The queries of a KV head are numbered token by token, and a task takes a run of them.
struct Runs {
    explicit Runs(const AttentionArgs& args)
        : group(args.heads.n_query / args.heads.n_kv), n_queries(args.n_tokens * group) {
        // Longer runs convert the cache less often; two tasks a thread even out their ends.
        const int wanted = ceil_div(2 * args.n_threads, args.heads.n_kv * most_pieces(args));
        const int fewest = ceil_div(n_queries, 512), most = ceil_div(n_queries, 64);
        const int n = wanted < fewest ? fewest : wanted > most ? most : wanted;
        length = round_up(ceil_div(n_queries, n), kPanel);
        count = ceil_div(n_queries, length);
    }

    int group, n_queries, length, count;
};

// A row's largest magnitude and its length. Both are NaN if the row is not finite.
struct Extent {
    QN_INLINE Extent(const float* row, int dim) {
        Floats peaks = zero(), squares = zero();
        for (int i = 0; i < dim; i += 2 * kLanes) {
            const Floats a = load(row + i), b = load(row + i + kLanes);
            const Floats aa = a * a, bb = b * b;
            peaks = max(peaks, max(aa, bb));
            squares = squares + (aa + bb);
        }
        const float total = sum_of(squares), poison = 0 * total;
        largest = sqrtf(max_of(peaks)) + kTiny + poison;
        length = sqrtf(total) + poison;
    }

    float largest, length;
};

// Packs a query or a key in place. Returns the size of its unit.
QN_INLINE float pack_row(float* row, int dim) {
    const Extent extent(row, dim);
    const Floats unit = max(splat(extent.largest / kLargest), splat(extent.length / kLength));
    const Floats factor = splat(1) / unit;
    const int n_words = dim / kPerWord;
    for (int i = 0; i < n_words; i += kLanes) {
        Floats x[kPerWord];
        for (int e = 0; e < kPerWord; ++e) x[e] = load(row + e * n_words + i) * factor;
        store(row + i, Words::pack(x));
    }
    return max_of(unit);
}

class Prompt {
public:
    Prompt(const AttentionArgs& args, Arena& arena)
        : args_(args),
          runs_(args),
          dim_(args.heads.dim),
          n_words_(dim_ / kPerWord),
          rows_(arena.matrix(kPanel > kBlock ? kPanel : kBlock, dim_)),
          keys_(arena.floats(kTile * n_words_)),
          values_(arena.floats(kTile * n_words_)),
          scores_(arena.floats(kTile * kPanel)),
          panel_floats_((4 + n_words_ + dim_) * kPanel),
          panels_(arena.floats(runs_.length / kPanel * panel_floats_)) {}

    void run(int task) {
        const int n_kv = args_.heads.n_kv, most = most_pieces(args_);
        const int piece = task / n_kv % most;
        const Pieces pieces = pieces_of(args_);
        if (piece >= pieces.count) return;
        kv_ = task % n_kv;
        // Later queries see more keys, so their tasks go first.
        first_query_ = (runs_.count - 1 - task / n_kv / most) * runs_.length;
        const int n_queries = least(runs_.length, runs_.n_queries - first_query_);
        const int n_panels = ceil_div(n_queries, kPanel);
        const int end = least(pieces.end(piece), context_of(n_panels - 1));
        const HeadRows keys(args_.keys, 0, kv_, dim_), values(args_.values, 0, kv_, dim_);

        for (int p = 0; p < n_panels; ++p) open_panel(p);
        for (int first = pieces.begin(piece); first < end; first += kTile) {
            pack_keys(keys, first, least(kTile, end - first));
            pack_values(values, first, least(kTile, end - first));
            Lookahead ahead;
            if (const int next = first + kTile; next < end) {
                ahead.add(keys[next], keys.bytes, keys.stride, least(kTile, end - next));
                ahead.add(values[next], values.bytes, values.stride, least(kTile, end - next));
            }
            ahead.pace(n_panels * (kTile + dim_) / kBlock);
            for (int p = 0; p < n_panels; ++p) {
                const int count = least(kTile, least(end, context_of(p)) - first);
                if (count > 0) attend(p, first, round_up(count, kBlock), ahead);
            }
        }
        for (int p = 0; p < n_panels; ++p) close_panel(p, piece);
    }

private:
    // Each member has a column for each query.
    struct Panel {
        float *position, *scale, *peak, *total;
        Matrix q, sum;
    };

    static int least(int a, int b) { return a < b ? a : b; }

    Panel panel(int p) const {
        const Matrix m = {panels_ + p * panel_floats_, kPanel};
        return {m[0], m[1], m[2], m[3], m.from(4, 0), m.from(4 + n_words_, 0)};
    }

    // The columns past the last query repeat it.
    int query(int p, int column) const {
        return least(first_query_ + p * kPanel + column, runs_.n_queries - 1);
    }
    int token(int p, int column) const { return query(p, column) / runs_.group; }
    int head(int p, int column) const { return kv_ * runs_.group + query(p, column) % runs_.group; }
    int context_of(int p) const { return args_.positions[token(p, kPanel - 1)] + 1; }

    void open_panel(int p) const {
        const Panel it = panel(p);
        for (int c = 0; c < kPanel; ++c) {
            copy_padded(args_.q + token(p, c) * args_.q_stride + head(p, c) * dim_, dim_, rows_[c],
                        0);
            it.position[c] = float(args_.positions[token(p, c)]);
            it.scale[c] = pack_row(rows_[c], dim_) / sqrtf(float(dim_));
            it.peak[c] = kNoScore;
            it.total[c] = 0;
        }
        transpose(rows_, kPanel, n_words_, it.q);
        clear(it.sum.data, dim_ * kPanel);
    }

    void close_panel(int p, int piece) const {
        const Panel it = panel(p);
        transpose(it.sum, dim_, kPanel, rows_);
        for (int c = 0; c < kPanel && first_query_ + p * kPanel + c < runs_.n_queries; ++c) {
            if (most_pieces(args_) == 1) {
                write_gated(args_, token(p, c), head(p, c), rows_[c], it.total[c]);
                continue;
            }
            const Partial partial(args_, most_pieces(args_), token(p, c), head(p, c), piece);
            std::memcpy(partial.sum, rows_[c], dim_ * sizeof(float));
            partial.peak = it.peak[c];
            partial.total = it.total[c];
        }
    }

    // Rows from `count` on are zero.
    void read_block(const HeadRows& cache, int first, int count) const {
        for (int j = 0; j < kBlock; ++j) {
            j < count ? cache.read(first + j, rows_[j]) : clear(rows_[j], dim_);
        }
    }

    // For each block of positions: [word][position].
    QN_NOINLINE void pack_keys(const HeadRows& cache, int first, int count) {
        for (int block = 0; block < count; block += kBlock) {
            read_block(cache, first + block, count - block);
            for (int j = 0; j < kBlock; ++j) key_scales_[block + j] = pack_row(rows_[j], dim_);
            transpose(rows_, kBlock, n_words_, {keys_ + block * n_words_, kBlock});
        }
    }

    // For each block of dimensions: [word of positions][dimension].
    QN_NOINLINE void pack_values(const HeadRows& cache, int first, int count) {
        const int dim = dim_;
        const Matrix rows = rows_;
        for (int block = 0; block < count; block += kBlock) {
            read_block(cache, first + block, count - block);
            for (int j = 0; j < kBlock; j += kPerWord) {
                Floats factors[kPerWord];
                for (int e = 0; e < kPerWord; ++e) {
                    const float largest = Extent(rows[j + e], dim).largest;
                    value_scales_[block + j + e] = largest / kLargestValue;
                    factors[e] = splat(kLargestValue / largest);
                }
                float* words = values_ + (block + j) / kPerWord * kBlock;
                for (int i = 0; i < dim; i += kLanes) {
                    Floats x[kPerWord];
                    for (int e = 0; e < kPerWord; ++e) x[e] = load(rows[j + e] + i) * factors[e];
                    store(words + i / kBlock * kBlock * (kTile / kPerWord) + i % kBlock,
                          Words::pack(x));
                }
            }
        }
    }

    QN_NOINLINE void attend(int p, int first, int count, Lookahead& ahead) const {
        const Panel it = panel(p);
        const Matrix scores = {scores_, kPanel};
        for (int block = 0; block < count; block += kBlock) {
            ahead.fetch();
            const auto finish = [to = scores.from(block, 0), key_scales = key_scales_ + block,
                                 scale = it.scale](int j, int c, Floats sum) {
                store(to[j] + c, Words::value(sum) * splat(key_scales[j]) * load(scale + c));
            };
            multiply_block<kPanel, Words>(0, 0, n_words_, {keys_ + block * n_words_, 1, kBlock},
                                          it.q, FromZero{}, finish);
        }
        if (first + count - 1 > it.position[0]) mask(it, first, count);

        alignas(64) float kept[kPanel], scale[kPanel];
        for (int c = 0; c < kPanel; c += kLanes) weigh(it, c, count, kept + c, scale + c);

        for (int block = 0; block < dim_; block += kBlock) {
            ahead.fetch();
            const auto finish = [to = it.sum.from(block, 0), &kept, &scale](int i, int c,
                                                                            Floats sum) {
                const Floats old = load(to[i] + c) * load(kept + c);
                store(to[i] + c, fma(Words::value(sum), load(scale + c), old));
            };
            multiply_block<kPanel, Words>(0, 0, count / kPerWord,
                                          {values_ + block * (kTile / kPerWord), 1, kBlock}, scores,
                                          FromZero{}, finish);
        }
    }

    // Caps each score at a number that is huge up to the query's position, and hugely negative
    // after.
    void mask(const Panel& it, int first, int count) const {
        for (int j = 0; j < count; ++j) {
            for (int c = 0; c < kPanel; c += kLanes) {
                const Floats lead = load(it.position + c) - splat(float(first + j)) + splat(0.5f);
                float* score = scores_ + j * kPanel + c;
                store(score, min(lead * splat(-20 * kNoScore), load(score)));
            }
        }
    }

    // Turns a vector of queries' scores into packed weights, which include the values' scales.
    // Yields the factors of the sums so far, and of the products with these weights.
    QN_INLINE void weigh(const Panel& it, int c, int count, float* kept, float* scale) const {
        const Matrix scores = {scores_ + c, kPanel};
        const Floats old_peak = load(it.peak + c);
        Floats peak = old_peak;
        for (int j = 0; j < count; j += 2)
            peak = max(peak, max(load(scores[j]), load(scores[j + 1])));

        Floats total = zero(), scaled_total = zero(), largest = splat(kTiny);
        for (int j = 0; j < count; ++j) {
            const Floats weight = exp(load(scores[j]) - peak);
            const Floats scaled = weight * splat(value_scales_[j]);
            store(scores[j], scaled);
            total = total + weight;
            scaled_total = scaled_total + scaled;
            largest = max(largest, scaled);
        }
        const Floats step =
            max(largest * splat(1 / kLargest), scaled_total * splat(1 / kTotalWeight));
        const Floats factor = splat(1) / step;
        for (int j = 0; j < count; j += kPerWord) {
            Floats x[kPerWord];
            for (int e = 0; e < kPerWord; ++e) x[e] = load(scores[j + e]) * factor;
            store(scores[j / kPerWord], Words::pack(x));
        }

        const Floats shrink = exp(old_peak - peak);
        store(it.peak + c, peak);
        store(it.total + c, fma(load(it.total + c), shrink, total));
        store(kept, shrink);
        store(scale, step);
    }

    const AttentionArgs& args_;
    const Runs runs_;
    const int dim_, n_words_;
    const Matrix rows_;
    float *const keys_, *const values_, *const scores_;
    const int64_t panel_floats_;
    float* const panels_;
    float key_scales_[kTile], value_scales_[kTile];
    int kv_ = 0, first_query_ = 0;
};

}  // namespace

const AttentionKernel prompt_attention_kernel = {
    [](const AttentionArgs& args) {
        return most_pieces(args) == 1 ? 0 : partial_bytes(args, most_pieces(args));
    },
    scratch_bytes_of<Prompt>,
    [](const AttentionArgs& args) {
        return args.heads.n_kv * most_pieces(args) * Runs(args).count;
    },
    run_in<Prompt>,
    [](const AttentionArgs& args, int token, int head) {
        merge_pieces(args, most_pieces(args), pieces_of(args).count, token, head);
    },
};

}  // namespace qn::cpu::QN_ISA
