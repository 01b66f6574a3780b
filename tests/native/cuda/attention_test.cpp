// The attention kernels against float64.
#include "ops/cuda/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "harness.h"
#include "state/layer_state.h"

namespace qn::cuda {
namespace {

using namespace test;
using Doubles = std::vector<double>;

constexpr float kEps = 1e-6f;
constexpr AttentionHeads kModelHeads{16, 2, 256, 64, 1e7f};
constexpr ggml_type kF16 = GGML_TYPE_F16, kQ8 = GGML_TYPE_Q8_0;

struct Problem {
    AttentionHeads heads;
    int n_tokens;
    std::vector<int> depths;  // of each sequence
    ggml_type key_type = kF16, value_type = kF16;
    float sharpness = 2;  // the scores' deviation
    int slack = 0;        // by which n_kv is too high
    int n_fresh = 1;

    int n_seqs = int(depths.size()), size = n_seqs * n_tokens;
    int width = heads.n_query * heads.dim, kv_width = heads.n_kv * heads.dim;
    int n_kv =
        round_up(*std::max_element(depths.begin(), depths.end()) + n_tokens + slack, kPageTokens);

    std::vector<int32_t> positions() const {
        std::vector<int32_t> all;
        for (int i = 0; i < size; ++i) all.push_back(depths[i / n_tokens] + i % n_tokens);
        return all;
    }

    std::string name() const {
        return join(heads.n_query, " on ", heads.n_kv, " heads of ", heads.dim, ", ", n_seqs, " x ",
                    n_tokens, " at ", depths[0], ", ", ggml_type_name(key_type), " ",
                    ggml_type_name(value_type));
    }
};

// Random rows that repeat with a period that no tile shares.
struct Cache {
    static constexpr int kPeriod = 1021;
    const Problem& p;
    ggml_type type;
    int64_t row_bytes = int64_t(ggml_row_size(type, p.kv_width));
    std::vector<char> pattern = encode();
    Buffer<char> buffer{pattern, size_t(row_bytes) * p.n_kv * p.n_seqs};

    std::vector<char> encode() const {
        std::vector<char> bytes(kPeriod * row_bytes);
        const auto values = random_floats(size_t(kPeriod) * p.kv_width);
        ggml_get_type_traits(type)->from_float_ref(values.data(), bytes.data(),
                                                   int64_t(values.size()));
        return bytes;
    }

    std::vector<float> decode(const char* rows, int n_rows) const {
        std::vector<float> values(size_t(n_rows) * p.kv_width);
        ggml_get_type_traits(type)->to_float(rows, values.data(), int64_t(values.size()));
        return values;
    }
};

// Both caches of some layers, in pages that lie in the reverse of their order.
struct Pages {
    const Cache &keys, &values;
    int n_layers;
    int count = keys.p.n_seqs * keys.p.n_kv / kPageTokens;
    int64_t layer_bytes = kPageTokens * (keys.row_bytes + values.row_bytes);
    Buffer<char> memory{size_t(layer_bytes) * n_layers * count};
    Buffer<char*> table{fill()};

    char* page(int index) const {
        return memory.data() + (count - 1 - index) * n_layers * layer_bytes;
    }
    int64_t offset(const Cache& cache, int layer) const {
        return layer * layer_bytes + (&cache == &values) * kPageTokens * keys.row_bytes;
    }

    void copy(bool to_pages, int layer = 0) const {
        for (int i = 0; i < count; ++i) {
            for (const Cache* cache : {&keys, &values}) {
                const size_t size = kPageTokens * cache->row_bytes;
                char *paged = page(i) + offset(*cache, layer),
                     *dense = cache->buffer.data() + i * size;
                check(cudaMemcpy(to_pages ? paged : dense, to_pages ? dense : paged, size,
                                 cudaMemcpyDefault),
                      "copy a page");
            }
        }
    }

    std::vector<char*> fill() const {
        for (int layer = 0; layer < n_layers; ++layer) copy(true, layer);
        std::vector<char*> all;
        for (int i = 0; i < count; ++i) all.push_back(page(i));
        return all;
    }

    CacheRows rows(const Cache& cache, int layer) const {
        return {table.data(), count / keys.p.n_seqs, cache.type == kQ8, cache.row_bytes,
                offset(cache, layer)};
    }
};

struct Layers {
    const Problem& p;
    int n_layers = 1;
    // A token's row holds each head's query and gate, then k, then v.
    int stride = 2 * p.width + 2 * p.kv_width;
    std::vector<float> x = random_floats(size_t(std::min(p.size, 300)) * stride, p.sharpness);
    std::vector<float> norms = random_floats(2 * p.heads.dim, 0.2f, 1);
    Cache keys{p, p.key_type}, values{p, p.value_type};
    Pages pages{keys, values, n_layers};
    Buffer<float> inputs{x, size_t(p.size) * stride}, norm_weights{norms};
    Buffer<float> q{size_t(p.size) * p.width}, y{q.size()};
    Buffer<int32_t> positions{p.positions()};
    Rows rows{inputs.data(), stride};
    Buffer<char> workspace{attend_workspace(attention_args(0, rows)) + 1};

    CachedTokens tokens(int layer) const {
        return {p.heads,
                p.n_seqs,
                p.n_tokens,
                positions.data(),
                pages.rows(keys, layer),
                pages.rows(values, layer)};
    }

    AttentionArgs attention_args(int layer, Rows queries) const {
        return {tokens(layer), p.n_kv, p.n_fresh, queries, rows, y.data()};
    }

    RopeArgs rope_args(int layer) const {
        return {tokens(layer),
                rows,
                rows.from(2 * p.width),
                rows.from(2 * p.width + p.kv_width),
                norm_weights.data(),
                norm_weights.data() + p.heads.dim,
                kEps,
                kEps,
                q.data()};
    }

    void run_both(void* stream, int layer) const {
        norm_rope_store(rope_args(layer), stream);
        attend(attention_args(layer, {q.data(), p.width}), workspace.data(), stream);
    }
};

void append_turned(Doubles& out, const float* x, const float* weight, const AttentionHeads& heads,
                   int position) {
    const double scale =
        1 / std::sqrt(std::inner_product(x, x + heads.dim, x, 0.0) / heads.dim + kEps);
    for (int i = 0; i < heads.dim; ++i) out.push_back(x[i] * scale * weight[i]);
    double* y = &out[out.size() - heads.dim];
    for (int i = 0, half = heads.rope_dim / 2; i < half; ++i) {
        const double angle = position * std::pow(double(heads.rope_base), -double(i) / half),
                     a = y[i], b = y[i + half];
        y[i] = a * std::cos(angle) - b * std::sin(angle);
        y[i + half] = a * std::sin(angle) + b * std::cos(angle);
    }
}

void check_rope(const Problem& p) {
    const Layers layers{p};
    const std::vector<char> before[] = {layers.keys.buffer.read(), layers.values.buffer.read()};
    norm_rope_store(layers.rope_args(0), nullptr);
    layers.pages.copy(false);
    const auto positions = p.positions();
    const int dim = p.heads.dim;
    Doubles q, cached[2];
    for (int t = 0; t < p.size; ++t) {
        const float *row = &layers.x[size_t(t) * layers.stride], *k = row + 2 * p.width;
        for (int i = 0; i < p.width; i += dim)
            append_turned(q, row + 2 * i, &layers.norms[0], p.heads, positions[t]);
        for (int i = 0; i < p.kv_width; i += dim)
            append_turned(cached[0], k + i, &layers.norms[dim], p.heads, positions[t]);
        cached[1].insert(cached[1].end(), k + p.kv_width, k + 2 * p.kv_width);
    }
    expect_close("rope " + p.name(), layers.q.read(), q, 1e-6);
    for (int i = 0; i < 2; ++i) {
        const Cache& cache = i ? layers.values : layers.keys;
        std::vector<char> after = cache.buffer.read(), written;
        for (int t = 0; t < p.size; ++t) {
            const int64_t at = (t / p.n_tokens * p.n_kv + positions[t]) * cache.row_bytes;
            written.insert(written.end(), &after[at], &after[at] + cache.row_bytes);
            std::copy_n(&before[i][at], cache.row_bytes, &after[at]);
        }
        expect_close("  new rows", cache.decode(written.data(), p.size), cached[i],
                     cache.type == kQ8 ? 7e-3 : 4e-4);
        expect("  other rows", after == before[i]);
    }
}

// Takes the first half of each input row for the queries.
void check_attention(const Problem& p) {
    const Layers layers{p};
    attend(layers.attention_args(0, layers.rows), layers.workspace.data(), nullptr);
    const auto keys = layers.keys.decode(layers.keys.pattern.data(), Cache::kPeriod);
    const auto values = layers.values.decode(layers.values.pattern.data(), Cache::kPeriod);
    const auto positions = p.positions();
    const int dim = p.heads.dim;
    Doubles want(size_t(p.size) * p.width);
    for (int row = 0; row < p.size * p.heads.n_query; ++row) {
        const int t = row / p.heads.n_query, head = row % p.heads.n_query,
                  length = positions[t] + 1;
        const float* x = &layers.x[size_t(t) * layers.stride];
        double *o = &want[size_t(row) * dim], sum = 0;
        for (int key = 0; key < std::min(length, Cache::kPeriod); ++key) {
            const int at = (t / p.n_tokens * p.n_kv + key) % Cache::kPeriod * p.kv_width +
                           head / (p.heads.n_query / p.heads.n_kv) * dim;
            const double score =
                std::inner_product(&keys[at], &keys[at] + dim, x + head * dim, 0.0);
            const double weight =
                std::exp(score / std::sqrt(dim)) * ceil_div(length - key, Cache::kPeriod);
            for (int i = 0; i < dim; ++i) o[i] += weight * values[at + i];
            sum += weight;
        }
        for (int i = 0; i < dim; ++i) o[i] /= sum * (1 + std::exp(-x[(2 * head + 1) * dim + i]));
    }
    // Rounding to half precision moves a score in proportion to its size.
    expect_close(p.name(), layers.y.read(), want, 5e-4 * p.sharpness);
}

// Against the two kernels, on the caches as they were.
void check_first_page(const Problem& p) {
    if (!suits_first_page(p.heads))
        return expect("wide values do not fit",
                      p.heads.dim == 256 && current_gpu().shared_bytes == kPortableSharedBytes);
    const Layers layers{p, 2};
    const auto results = [&](int layer) {
        layers.pages.copy(false, layer);
        return std::tuple(layers.q.read(), layers.y.read(), layers.keys.buffer.read(),
                          layers.values.buffer.read());
    };
    attend_first_page(layers.rope_args(0), layers.y.data(), nullptr);
    const auto [q, y, keys, values] = results(0);
    layers.run_both(nullptr, 1);
    const auto [want_q, want_y, want_keys, want_values] = results(1);
    expect_close("first page " + p.name(), y, {want_y.begin(), want_y.end()}, 5e-4);
    expect("  queries and caches", q == want_q && keys == want_keys && values == want_values);
}

const Check rope("rope", [] {
    check_rope({kModelHeads, 3, {254}});
    check_rope({kModelHeads, 1, {0, 300, 7}, kQ8, kF16});
    check_rope({{3, 1, 128, 128, 1e4f}, 2, {5}, kF16, kQ8});
    check_rope({{2, 1, 64, 20, 1e7f}, 2, {262142}, kQ8, kQ8});
});

const Check decode("attention decode", [] {
    for (const int depth : {0, 15, 16, 63, 64, 255, 256, 1500})
        check_attention({kModelHeads, 1, {depth}});
    for (const int dim : {64, 128, 256}) {
        check_attention({{6, 2, dim, 0, 0}, 1, {100, 0, 31}, kQ8, kF16});
        check_attention({{11, 1, dim, 0, 0}, 1, {700, 3}, kF16, kQ8});
    }
    check_attention({{1, 1, 64, 0, 0}, 1, {3000}, kF16, kF16, 30, 3000});
    check_attention({kModelHeads, 1, {14, 22, 23, 262}, kF16, kF16, 2, 0, kShortSpan});
});

const Check first_page("attention first page", [] {
    check_first_page({kModelHeads, 1, {0, 7, 8, 15, 16, 100, 255}});
    check_first_page({{32, 2, 256, 64, 1e7f}, 1, {130}});
    check_first_page({{18, 2, 128, 128, 1e4f}, 1, {47, 240}});
    check_first_page({{3, 3, 64, 20, 1e7f}, 1, {33}});
});

const Check prefill("attention prefill", [] {
    check_attention({kModelHeads, 17, {0}});
    check_attention({{8, 1, 256, 0, 0}, 9, {250}, kQ8, kQ8});
    check_attention({{3, 1, 128, 0, 0}, 90, {70}, kF16, kQ8});
    check_attention({{1, 1, 128, 0, 0}, 9, {900}, kF16, kF16, 30});
    check_attention({{1, 1, 128, 0, 0}, 130, {0}, kF16, kF16, 2, 2000});
    check_attention({{4, 2, 64, 0, 0}, 33, {31}, kQ8, kF16});
    check_attention({{12, 2, 256, 0, 0}, 4, {510}, kF16, kF16, 2, 4000});
});

#ifndef QN_EMULATED
const Check full_size("attention full size", [] {
    check_attention({kModelHeads, 1, {262143}});
    check_attention({kModelHeads, 1, {32768, 5, 4000, 20000}, kQ8, kQ8});
    check_attention({kModelHeads, 20, {32768}});
    check_attention({kModelHeads, 200, {100}});
});
#endif

// Both ops of a layer, or with `rope_only` the first.
void time(const Problem& p, int n_layers, bool rope_only = false) {
    const Layers layers{p, n_layers};
    const double n_keys = p.depths[0] + (p.n_tokens + 1) / 2.0;
    const double bytes =
        p.n_seqs * n_keys * double(layers.keys.row_bytes + layers.values.row_bytes);
    measure((rope_only ? "rope " : "") + p.name(), n_layers,
            rope_only ? 8.0 * p.size * p.width : bytes,
            rope_only ? 0 : 4 * n_keys * p.size * p.width, [&](void* stream, int layer) {
                rope_only ? norm_rope_store(layers.rope_args(layer), stream)
                          : layers.run_both(stream, layer);
            });
}

const Benchmark time_decode("attention decode", [] {
    time({kModelHeads, 1, {100}}, 48, true);
    for (const int depth : {10, 60, 120, 250, 500, 2000, 8000}) time({kModelHeads, 1, {depth}}, 48);
    for (const ggml_type type : {kF16, kQ8}) {
        for (const int depth : {32768, 262000}) time({kModelHeads, 1, {depth}, type, type}, 12);
    }
    for (const int depth : {120, 4000}) time({kModelHeads, 1, std::vector(16, depth)}, 24);
});

const Benchmark time_prefill("attention prefill", [] {
    time({kModelHeads, 4096, {0}}, 4, true);
    for (const int n_tokens : {512, 4096}) time({kModelHeads, n_tokens, {0}}, 4);
    for (const int n_tokens : {4, 8, 16, 512, 2048}) time({kModelHeads, n_tokens, {32768}}, 4);
    time({kModelHeads, 2048, {32768}, kQ8, kQ8}, 4);
});

}  // namespace
}  // namespace qn::cuda
