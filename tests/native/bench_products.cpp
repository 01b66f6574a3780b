// Times the product kernels on weights that stream from memory.
// Usage: bench_products [THREADS [TYPES [WIDTH [TOKENS...]]]]   TYPES is "all" or like "q4_K,q6_K"
#include <algorithm>
#include <chrono>
#include <cstring>
#include <random>
#include <string>
#include <thread>

#include "product_samples.h"

namespace {

using namespace qn::cpu;
using namespace qn::test;

constexpr size_t kThreadBytes = 96 << 20;
constexpr int kTaskRows = 512;

// What one thread reads and writes.
class Stream {
public:
    Stream() : weights_(kThreadBytes), y_(kMaxTokens * kTaskRows) {}

    void fill(const TypeSamples& type) {
        std::minstd_rand random;
        for (size_t at = 0; at + type.block_bytes <= kThreadBytes; at += type.block_bytes) {
            std::memcpy(&weights_[at], type.bytes[random() % TypeSamples::kCount],
                        type.block_bytes);
        }
    }

    void multiply(const ProductKernel& kernel, Product product, const EncodedTokens& x,
                  size_t n_tasks) {
        Token tokens[kMaxTokens];
        for (int t = 0; t < product.n_tokens; ++t)
            tokens[t] = {x.token(t), nullptr, 1, &y_[t * kTaskRows]};
        product.tokens = tokens;
        const size_t task_bytes = kTaskRows * product.row_bytes,
                     capacity = kThreadBytes / task_bytes;
        for (size_t i = 0; i < n_tasks; ++i, ++task_) {
            product.weights = &weights_[task_ % capacity * task_bytes];
            product.next = &weights_[(task_ + 1) % capacity * task_bytes];
            kernel.multiply(product);
        }
    }

private:
    std::vector<char> weights_;
    std::vector<float> y_;
    size_t task_ = 0;
};

template <class Work>
double seconds_on_all(std::vector<Stream>& streams, Work work) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (Stream& stream : streams) threads.emplace_back([&] { work(stream); });
    for (std::thread& thread : threads) thread.join();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) {
    std::vector<Stream> streams(argc > 1 ? std::max(1, std::atoi(argv[1])) : 1);
    const std::string wanted = argc > 2 ? argv[2] : "all";
    const int width = argc > 3 ? std::max(1, std::atoi(argv[3]) / kSpan) * kSpan : 2048;
    std::vector<int> token_counts;
    for (int i = 4; i < argc; ++i)
        token_counts.push_back(std::clamp(std::atoi(argv[i]), 1, kMaxTokens));
    if (token_counts.empty()) token_counts = {1, 4, 10, kMaxTokens};

    const Isa isa = chosen_isa();
    const auto samples = read_samples(QN_PRODUCT_SAMPLES);
    std::printf("%s, %zu threads, width %d: GB/s of weights and GMAC/s\n%8s", isa_name(isa),
                streams.size(), width, "tokens");
    for (int n_tokens : token_counts) std::printf(" %14d", n_tokens);
    for (const TypeSamples& type : *samples) {
        const bool named =
            ("," + wanted + ",").find("," + std::string(type.name) + ",") != std::string::npos;
        if (!find_kernel(isa, type.type, 0) || !(named || wanted == "all")) continue;
        seconds_on_all(streams, [&](Stream& stream) { stream.fill(type); });
        std::printf("\n%8s", type.name);
        for (int n_tokens : token_counts) {
            const ProductKernel* kernel = find_kernel(isa, type.type, n_tokens);
            const EncodedTokens x(*kernel, std::vector<float>(size_t(width) * n_tokens, 1), width);
            const size_t row_bytes = size_t(width) / type.block * type.block_bytes;
            const Product product{nullptr, row_bytes, width,           kTaskRows,          nullptr,
                                  nullptr, n_tokens,  x.span_stride(), &samples->codebooks};
            const size_t n_tasks = 1 + kThreadBytes * 8 / (7 + n_tokens) / (kTaskRows * row_bytes);
            double best = 1e9;
            for (int repeat = 0; repeat < 3; ++repeat) {
                best = std::min(best, seconds_on_all(streams, [&](Stream& stream) {
                                    stream.multiply(*kernel, product, x, n_tasks);
                                }));
            }
            const double rows = double(streams.size() * n_tasks * kTaskRows) / best / 1e9;
            std::printf(" %7.1f %6.0f", rows * double(row_bytes), rows * width * n_tokens);
        }
    }
    std::printf("\n");
}
