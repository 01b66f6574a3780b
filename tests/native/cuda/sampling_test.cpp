// The op Candidates, and the choices that samplers make from its result and from whole rows.
#include <algorithm>
#include <numeric>

#include "harness.h"
#include "ops/cuda/sampling/selection.h"
#include "sampling/row.h"
#include "sampling/summary.h"

namespace qn::cuda {
namespace {

using namespace test;

// The op's result for some rows, in RAM.
class Summaries {
public:
    Summaries(const std::vector<float>& logits, int count, const std::vector<DrawRequest>& requests)
        : layout_{int(requests.size()), count},
          n_vocab_(int(logits.size() / requests.size())),
          requests_(requests) {
        const Buffer<float> x(logits);
        const Buffer<DrawRequest> asked(requests);
        const Buffer<char> y(layout_.size());
        const Selection s{{x.data(), n_vocab_}, n_vocab_, asked.data(), layout_, y.data()};
        const Buffer<char> workspace(selection_workspace(s));
        launch_selection(s, workspace.data(), nullptr);
        data_ = y.read();
    }

    Summary operator[](int row) const {
        return Summary::of_row(data_.data(), layout_, row, n_vocab_, requests_[row]);
    }

private:
    SummaryLayout layout_;
    int n_vocab_;
    std::vector<DrawRequest> requests_;
    std::vector<char> data_;
};

std::vector<Candidate> ranking(const float* logits, int n_vocab) {
    std::vector<Candidate> all;
    for (int token = 0; token < n_vocab; ++token) all.push_back({token, logits[token]});
    std::sort(all.begin(), all.end(), is_better);
    return all;
}

void check_summaries(int n_vocab, int count, float mean) {
    const std::vector<float> logits = random_floats(2 * n_vocab, 3, mean);
    const Summaries summaries(logits, count, {{}, {7, 1.f}});
    bool same = true;
    for (int row = 0; row < 2; ++row) {
        const Summary s = summaries[row];
        const std::vector<Candidate> want = ranking(&logits[row * n_vocab], n_vocab);
        std::vector<Candidate> got(s.candidates, s.candidates + count);
        std::sort(got.begin(), got.end(), is_better);
        for (int i = 0; i < count; ++i)
            same &= got[i].token == want[i].token && got[i].logit == want[i].logit;
        double mass = 0;
        for (const Candidate& c : want) mass += std::exp(double(c.logit) - want[0].logit);
        same &= s.header.max == want[0].logit && s.header.floor == want[count - 1].logit &&
                std::abs(s.header.mass / mass - 1) < 1e-5;
    }
    size_t n_binned = 0;
    for (int b = 0; b < TailBin::kPerRow; ++b)
        n_binned += summaries[1].bins[b].tally >> TailBin::kMassBits;
    expect(join(count, " of ", n_vocab, " logits around ", mean),
           same && n_binned == size_t(n_vocab - count));
}

const Check candidates("candidates", [] {
    // Around 3e7, floats are so sparse that most of them tie.
    for (float mean : {0.f, -3e7f}) {
        for (int count : {1, 64, 1024}) check_summaries(20500, count, mean);
        check_summaries(7, 7, mean);
    }
});

const Check unsound("logits that are no numbers", [] {
    constexpr int kVocab = 9000;
    const float values[] = {NAN, -NAN, INFINITY, -INFINITY};
    std::vector<float> logits = random_floats(6 * kVocab);
    for (int row = 0; row < 4; ++row) logits[row * kVocab + 2999 * row] = values[row];
    std::fill_n(&logits[4 * kVocab], kVocab, -INFINITY);
    std::fill_n(&logits[5 * kVocab], kVocab - 1, -INFINITY);
    const Summaries summaries(logits, 64, std::vector<DrawRequest>(6, {1, 1.f}));
    for (int row = 0; row < 6; ++row) {
        const bool want = row == 3 || row == 5;
        expect(join("row ", row, want ? " is sound" : " is not sound"),
               summaries[row].is_sound() == want &&
                   Row{&logits[row * kVocab], kVocab}.is_sound() == want);
    }
});

// sampling/draw.h, word for word, on tokens that are sorted by their adjusted logits.
int32_t reference_choice(const std::vector<Candidate>& sorted, const Rule& rule) {
    const size_t count = std::min(sorted.size(), rule.top_k);
    const auto mass = [&](size_t i) { return std::exp(double(sorted[i].logit) - sorted[0].logit); };
    double total = 0, above = 0, lead = -INFINITY;
    for (size_t i = 0; i < count; ++i) total += mass(i);
    int32_t leader = -1;
    for (size_t i = 0; i < count; above += mass(i++)) {
        if (i > 0 && (mass(i) < rule.min_p || (rule.top_p < 1 && above >= rule.top_p * total)))
            break;
        const double score = double(sorted[i].logit) * rule.draw.coldness +
                             gumbel(uniform_of(rule.draw.key, sorted[i].token));
        if (score > lead) lead = score, leader = sorted[i].token;
    }
    return leader;
}

enum class Change { none, bans, penalties, rewards, dense_mask, sparse_mask };

Adjustments adjustments_for(Change change, const std::vector<Candidate>& raw) {
    const qn_token_value biases[] = {{raw[1].token, -INFINITY},
                                     {raw[500].token, -INFINITY},
                                     {raw[900].token, 2.f},
                                     {raw[3].token, 1.f}};
    qn_sampler_options options{};
    options.repeat_penalty = change == Change::penalties ? 1.2f : 1;
    options.presence_penalty = change == Change::penalties ? 1.5f : 0;
    options.penalty_last_n = 30;
    options.biases = biases;
    options.n_biases = change == Change::bans ? 2 : change == Change::rewards ? 4 : 0;
    Adjustments adjustments(options);
    for (int i = 0; i < 40; ++i) adjustments.accept(raw[(39 - i) * (39 - i) / 4].token);
    std::vector<uint32_t> mask(ceil_div<size_t>(raw.size(), 32));
    for (size_t i = 0; i < mask.size(); ++i) {
        const uint64_t a = random_bits(1, i), b = random_bits(2, i);
        mask[i] = uint32_t(change == Change::dense_mask ? a | a >> 32 | b | b >> 32
                                                        : a & a >> 32 & b & b >> 32);
    }
    if (change >= Change::dense_mask) adjustments.set_mask(mask.data(), mask.size());
    return adjustments;
}

struct Filters {
    size_t top_k;
    float top_p, min_p;
};

constexpr size_t kAll = 1 << 24;
constexpr Filters kFilters[] = {{1, 1, 0},       {40, .95f, .05f}, {20, .8f, 0},
                                {64, .95f, 0},   {kAll, 1, 0},     {kAll, .95f, .05f},
                                {kAll, .95f, 0}, {kAll, .3f, 0},   {kAll, 1, .01f},
                                {2000, .9f, 0},  {2000, 1, 0},     {kAll, 0, 0}};

// One summary serves every filter and adjustment, as the device knows of neither.
void check_choices(float deviation, float temperature) {
    constexpr int kVocab = 6007, kDraws = 12;
    const std::vector<float> row = random_floats(kVocab, deviation);
    const std::vector<Candidate> raw = ranking(row.data(), kVocab);
    std::vector<float> logits;
    std::vector<DrawRequest> requests;
    for (int i = 0; i < kDraws; ++i) {
        logits.insert(logits.end(), row.begin(), row.end());
        requests.push_back({random_bits(raw[0].token, i), 1 / temperature});
    }
    const Summaries summaries(logits, 64, requests);

    int n_wrong = 0, n_plain = 0, n_plain_doubts = 0;
    for (int change = 0; change <= int(Change::sparse_mask); ++change) {
        const Adjustments adjustments = adjustments_for(Change(change), raw);
        std::vector<float> adjusted;
        for (int token = 0; token < kVocab; ++token)
            adjusted.push_back(adjustments.apply(token, row[token]));
        const std::vector<Candidate> sorted = ranking(adjusted.data(), kVocab);
        for (const auto& [top_k, top_p, min_p] : kFilters) {
            for (int i = 0; i < kDraws; ++i) {
                const Rule rule{adjustments, top_k, top_p, min_p, requests[i]};
                const int32_t want = reference_choice(sorted, rule);
                const std::optional<int32_t> got = summaries[i].choose(rule);
                n_wrong += got.value_or(want) != want;
                n_wrong += summaries[(i + 1) % kDraws].choose(rule).value_or(want) != want;
                n_wrong += Row{row.data(), kVocab}.choose(rule) != want;
                if (Change(change) <= Change::bans) ++n_plain, n_plain_doubts += !got;
            }
        }
    }
    expect(join("deviation ", deviation, ", temperature ", temperature, ": ", n_wrong, " wrong, ",
                n_plain_doubts, " of ", n_plain, " left to the row"),
           n_wrong == 0 && n_plain_doubts <= n_plain / 10);
}

const Check choices("choices", [] {
    for (float deviation : {0.01f, 1.f, 2.5f, 8.f}) {
        for (float temperature : {0.7f, 3.f}) check_choices(deviation, temperature);
    }
});

const Check frequencies("frequencies", [] {
    constexpr int kDraws = 100000;
    const std::vector<float> logits{0, -1, 2, 1, -4, 1.5f};
    qn_sampler_options options{};
    options.repeat_penalty = 1;
    const Adjustments none(options);
    std::vector<float> got(logits.size());
    for (int i = 0; i < kDraws; ++i) {
        const Rule rule{none, kAll, 1, 0, {random_bits(5, i), 0.5f}};
        got[Row{logits.data(), int(logits.size())}.choose(rule)] += 1;
    }
    std::vector<double> want;
    for (float logit : logits) want.push_back(std::exp(logit * 0.5));
    const double total = std::accumulate(want.begin(), want.end(), 0.0);
    for (double& count : want) count *= kDraws / total;
    // The counts' noise has a norm of about sqrt(kDraws), or 0.6% of theirs.
    expect_close("follow the softmax", got, want, 0.015);
});

constexpr int kLargeVocab = 248320;

const Benchmark summaries("summaries", [] {
    for (int n_rows : {1, 16}) {
        const Buffer<float> logits(random_floats(size_t(n_rows) * kLargeVocab, 2));
        for (auto [count, coldness] : {std::pair{1, 0.f}, {64, 0.f}, {64, 1.f}, {256, 0.f}}) {
            const SummaryLayout layout{n_rows, count};
            const Buffer<DrawRequest> requests({{1, coldness}}, n_rows);
            const Buffer<char> y(layout.size());
            const Selection s{
                {logits.data(), kLargeVocab}, kLargeVocab, requests.data(), layout, y.data()};
            const Buffer<char> workspace(selection_workspace(s));
            measure(join(n_rows, " rows, ", count, " candidates", coldness ? ", bins" : ""), 16,
                    double(logits.bytes()), 0,
                    [&](void* stream, int) { launch_selection(s, workspace.data(), stream); });
        }
    }
});

}  // namespace
}  // namespace qn::cuda
