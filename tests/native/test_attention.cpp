#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "harness.h"
#include "ops/cpu/attention/kernels.h"
#include "scratch.h"

using namespace qn;
using namespace qn::cpu;
using namespace qn::test;

namespace {

double half_at(const char* bytes) {
    uint16_t half;
    std::memcpy(&half, bytes, 2);
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    const double size = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    return half >> 15 ? -size : size;
}

// Each page is an allocation of its own, and its rows follow another layer's.
struct Cache {
    Cache(int width, int capacity, int n_seqs, bool quantized)
        : width(width),
          list_size(capacity / kPageTokens),
          quantized(quantized),
          row_bytes(quantized ? width / 32 * 34 : width * 2),
          memory(n_seqs * list_size, std::vector<char>(kOffset + kPageTokens * row_bytes)) {
        for (std::vector<char>& page : memory) pages.push_back(page.data());
    }

    CacheRows rows() const { return {pages.data(), list_size, quantized, row_bytes, kOffset}; }

    std::vector<double> row(int seq, int position) const {
        const char* data = pages[seq * list_size + position / kPageTokens] + kOffset +
                           position % kPageTokens * row_bytes;
        std::vector<double> values(width);
        for (int i = 0; i < width; ++i) {
            const char* block = data + i / 32 * 34;
            values[i] =
                quantized ? half_at(block) * int8_t(block[2 + i % 32]) : half_at(data + 2 * i);
        }
        return values;
    }

    static constexpr int kOffset = 512;
    int width, list_size;
    bool quantized;
    int64_t row_bytes;
    std::vector<std::vector<char>> memory;
    std::vector<char*> pages;
};

// A layer with random inputs. Sequence s has `depth / (s + 1)` tokens before the step.
struct Mixer {
    Mixer(Isa isa, AttentionHeads heads, int n_seqs, int n_tokens, int depth, bool q8_keys,
          bool q8_values)
        : isa(isa),
          heads(heads),
          n_seqs(n_seqs),
          n_tokens(n_tokens),
          size(n_seqs * n_tokens),
          q_width(heads.n_query * heads.dim),
          kv_width(heads.n_kv * heads.dim),
          capacity(round_up(depth + n_tokens, 256)),
          keys(kv_width, capacity, n_seqs, q8_keys),
          values(kv_width, capacity, n_seqs, q8_values),
          q_gate(uniform(size * 2 * q_width, -3, 3)),
          k(uniform(size * kv_width)),
          v(uniform(size * kv_width)),
          q_norm(uniform(heads.dim, 1, 2)),
          k_norm(uniform(heads.dim, 1, 2)),
          q(size * q_width, NAN) {
        for (int i = 0; i < size; ++i)
            positions.push_back(depth / (i / n_tokens + 1) + i % n_tokens);
        for (int i = 0; i < heads.rope_dim; i += 2) {
            frequencies.push_back(std::pow(double(heads.rope_base), -double(i) / heads.rope_dim));
        }
    }

    AttentionStep step(float* out) const {
        return {heads,         n_seqs,      n_tokens, positions.data(), keys.rows(), values.rows(),
                q_gate.data(), 2 * q_width, out};
    }

    RopeArgs rope_args() {
        return {step(q.data()), k.data(), v.data(), kv_width,           kv_width, q_norm.data(),
                k_norm.data(),  1e-6f,    1e-6f,    frequencies.data(), 1};
    }

    void rope() {
        const RopeArgs args = rope_args();
        Scratch scratch(rope_kernel(isa).scratch_bytes(args));
        for (int token = 0; token < size; ++token)
            rope_kernel(isa).run(args, token, scratch.data());
    }

    // Fills every row of the cache, those past the step too, with values between `low` and 1.
    void fill_cache(float low) {
        RopeArgs args = rope_args();
        Scratch scratch(rope_kernel(isa).scratch_bytes(args));
        for (int i = 0; i < n_seqs * capacity; ++i) {
            const std::vector<float> key = uniform(kv_width), value = uniform(kv_width, low, 1);
            const std::vector<int32_t> position(size, i % capacity);
            args.k = key.data(), args.v = value.data(), args.k_stride = args.v_stride = 0;
            args.positions = position.data();
            rope_kernel(isa).run(args, i / capacity * n_tokens, scratch.data());
        }
    }

    std::vector<float> attend(int n_threads) const {
        const AttentionKernel& kernel =
            n_tokens == 1 ? decode_attention_kernel(isa) : prompt_attention_kernel(isa);
        std::vector<float> out(q.size(), NAN);
        AttentionArgs args = {step(out.data()), q.data(), q_width, capacity, n_threads, nullptr};
        Scratch partials(kernel.partial_bytes(args)), scratch(kernel.scratch_bytes(args));
        args.partials = partials.data();
        for (int task = 0; task < kernel.n_tasks(args); ++task)
            kernel.run(args, task, scratch.data());
        for (int i = 0; kernel.partial_bytes(args) && i < size * heads.n_query; ++i) {
            kernel.merge(args, i / heads.n_query, i % heads.n_query);
        }
        return out;
    }

    std::vector<double> expected_rope(const float* x, const std::vector<float>& weight,
                                      int position) const {
        double squares = 0;
        for (int i = 0; i < heads.dim; ++i) squares += double(x[i]) * x[i];
        std::vector<double> y(heads.dim);
        for (int i = 0; i < heads.dim; ++i) {
            y[i] = x[i] / std::sqrt(squares / heads.dim + 1e-6) * weight[i];
        }
        for (int i = 0, half = heads.rope_dim / 2; i < half; ++i) {
            const double angle = position * frequencies[i], a = y[i], b = y[half + i];
            y[i] = a * std::cos(angle) - b * std::sin(angle);
            y[half + i] = a * std::sin(angle) + b * std::cos(angle);
        }
        return y;
    }

    std::vector<double> expected_attention() const {
        std::vector<double> out(q.size()), totals(size * heads.n_query);
        const int dim = heads.dim, group = heads.n_query / heads.n_kv;
        for (int row = 0; row < n_seqs * capacity; ++row) {
            const int seq = row / capacity, position = row % capacity;
            const std::vector<double> key = keys.row(seq, position),
                                      value = values.row(seq, position);
            for (int i = 0; i < n_tokens * heads.n_query; ++i) {
                const int query = seq * n_tokens * heads.n_query + i;
                if (position > positions[query / heads.n_query]) continue;
                const int kv = query % heads.n_query / group * dim;
                double score = 0;
                for (int d = 0; d < dim; ++d) score += q[query * dim + d] * key[kv + d];
                const double weight = std::exp(score / std::sqrt(dim));
                totals[query] += weight;
                for (int d = 0; d < dim; ++d) out[query * dim + d] += weight * value[kv + d];
            }
        }
        for (size_t i = 0; i < out.size(); ++i) {
            out[i] /= totals[i / dim] * (1 + std::exp(-q_gate[(i / dim * 2 + 1) * dim + i % dim]));
        }
        return out;
    }

    Isa isa;
    AttentionHeads heads;
    int n_seqs, n_tokens, size, q_width, kv_width, capacity;
    Cache keys, values;
    std::vector<float> q_gate, k, v, q_norm, k_norm, q;
    std::vector<int32_t> positions;
    std::vector<double> frequencies;
};

constexpr AttentionHeads kReal = {16, 2, 256, 64, 1e7f}, kOdd = {9, 3, 96, 22, 1e4f};
constexpr AttentionHeads kSmall = {2, 1, 32, 32, 1e7f};

// Half a unit in the last place of F16, and a step of Q8_0.
constexpr double kF16 = 0x1p-11, kQ8 = 1. / 127;

void check_attention(Mixer layer, float sharpness = 1, float lowest_value = -1) {
    layer.fill_cache(lowest_value);
    layer.rope();
    for (float& x : layer.q) x *= sharpness;
    const std::string what = join(layer.n_seqs, " x ", layer.n_tokens, " tokens at ",
                                  layer.positions[0], ", width ", layer.heads.dim);
    const std::vector<float> out = layer.attend(1);
    // A prompt's operands are rounded about as F16 would round them.
    expect_close(out, layer.expected_attention(),
                 (layer.n_tokens == 1 ? 1e-5 : kF16) * std::max(1.f, sharpness), what);
    expect(out == layer.attend(24), what + ": the same on 24 threads");
}

}  // namespace

QN_TEST(rope_turns_queries_and_fills_the_cache) {
    for (bool quantized : {false, true}) {
        for (auto [heads, depth] : {std::pair{kReal, 5}, {kOdd, 300}, {kSmall, 262143}}) {
            Mixer layer(isa, heads, 2, 1, depth, quantized, !quantized);
            layer.rope();
            const int dim = heads.dim;
            for (int t = 0; t < 2; ++t) {
                const int position = layer.positions[t];
                for (int h = t * heads.n_query; h < (t + 1) * heads.n_query; ++h) {
                    expect_close(
                        {&layer.q[h * dim], &layer.q[h * dim] + dim},
                        layer.expected_rope(&layer.q_gate[2 * h * dim], layer.q_norm, position),
                        1e-6, "query");
                }
                const std::vector<double> key = layer.keys.row(t, position);
                for (int h = 0; h < heads.n_kv; ++h) {
                    const float* k = &layer.k[(t * heads.n_kv + h) * dim];
                    expect_close({&key[h * dim], &key[h * dim] + dim},
                                 layer.expected_rope(k, layer.k_norm, position),
                                 quantized ? kQ8 : kF16, "key");
                }
                const float* v = &layer.v[t * layer.kv_width];
                expect_close({v, v + layer.kv_width}, layer.values.row(t, position),
                             quantized ? kF16 : kQ8, "value");
            }
        }
    }
}

QN_TEST(attention_of_one_token) {
    for (int depth : {0, 15, 16, 63, 64, 255, 1024, 4096, 16384}) {
        check_attention(Mixer(isa, kSmall, 1, 1, depth, false, false));
    }
    check_attention(Mixer(isa, kReal, 1, 1, 130, false, false));
    check_attention(Mixer(isa, kReal, 2, 1, 70, true, true));
    check_attention(Mixer(isa, kOdd, 3, 1, 200, true, false));
    check_attention(Mixer(isa, kOdd, 1, 1, 200, false, true), 30);
}

QN_TEST(attention_of_a_prompt) {
    for (auto [n_tokens, depth] :
         {std::pair{2, 0}, {2, 255}, {9, 9000}, {127, 200}, {128, 0}, {129, 127}, {300, 1}}) {
        check_attention(Mixer(isa, kSmall, 1, n_tokens, depth, false, false));
    }
    check_attention(Mixer(isa, kReal, 1, 9, 125, false, false));
    check_attention(Mixer(isa, kReal, 1, 3, 20, true, true));
    check_attention(Mixer(isa, kOdd, 1, 23, 250, true, false));
    check_attention(Mixer(isa, kOdd, 1, 5, 250, false, true), 30);
}

QN_TEST(attention_sums_do_not_overflow) {
    // Equal weights on equal values are the largest sums that a tile can have.
    check_attention(Mixer(isa, kSmall, 1, 130, 256, false, false), 0, 1);
}
