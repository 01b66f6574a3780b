// Programs against the same ops in a kernel each, which the other tests hold to float64.
#include <algorithm>
#include <cmath>

#include "layer_stack.h"
#include "ops/cuda/program/pass.h"
#ifndef QN_EMULATED
#include "runtime/cuda/handles.h"
#endif

namespace qn::cuda {
namespace {

using namespace test;

// Both round a product's input to 16 bits, which a last bit before can tip either way.
constexpr double kTolerance = 2e-4;
// A batch rounds inputs and weights to halves, as the slab form does, in a chain of products.
constexpr double kBatchTolerance = 2e-3;

struct Expected {
    std::vector<size_t> lengths;  // of the programs that the layers must become
    int n_steps = 1, n_vocab = 0;
    double tolerance = kTolerance;
};

void check_stack(const std::string& name, const LayerShape& shape,
                 const std::vector<LayerTypes>& layers, const Expected& expected,
                 const StepShape& spans = {{}}) {
    if (n_rows(spans) > program::Resources::of(current_gpu(), 1, 0).most_tokens) return;
    LayerStack stack(shape, layers, expected.n_vocab);
    const auto tokens = random_floats(expected.n_steps * n_rows(spans) * shape.n_embd);
    const auto want = stack.run(tokens, spans, false), got = stack.run(tokens, spans, true);
    for (size_t i = 0; i < want.size(); ++i) {
        expect_close(join(name, ", result ", i), got[i], {want[i].begin(), want[i].end()},
                     expected.tolerance);
    }
    if (expected.n_steps > 1)
        expect("a second run gives the same bits", stack.run(tokens, spans, true) == got);
    expect(name + " has the expected programs", stack.step(true) == expected.lengths);
}

const Check steps("programs: several steps", [] {
    expect("the GPU runs programs", runs_programs());
    check_stack("two layers", {}, {{}, {}}, {{12}, 3});
});

// With so few weights and no shared expert, each token has a crew to itself.
const Check crews("programs: a crew for each token", [] {
    const LayerShape sparse{256, 1, 2, 8, 2, 256, 0}, tiled{256, 2, 4, 8, 1, 256, 0, true};
    check_stack("three sequences", sparse, {{}, {}}, {{12}, 2}, StepShape(3));
    check_stack("drafts", sparse, {{}}, {{7}, 1, 100}, {{4, true}});
    check_stack("a short prompt", tiled, {{}}, {{6}, 2}, {{2}});
    check_stack("two kinds of span", sparse, {{}}, {{6}}, {{1, true}, {3}});
});

// Products take all tokens in one batch or in several, some of them ragged.
const Check batches("programs: batches of tokens", [] {
    const LayerShape dense{1024, 2, 4, 0, 0, 2304}, sparse{320, 1, 2, 8, 1, 320, 320};
    const Expected one_program{{5}, 1, 0, kBatchTolerance};
    LayerTypes unlike{GGML_TYPE_IQ2_XS};
    unlike.up = GGML_TYPE_Q5_K;
    check_stack("drafts", dense, {unlike}, one_program, {{4, true}});
    check_stack("a short prompt", dense, {{}}, one_program, {{5}});
    check_stack("spans of every kind", dense, {{}}, one_program, {{1}, {1, true}, {2}, {3, true}});
    check_stack("the most drafts", dense, {{}}, one_program, {{kProgramTokens, true}});
    const LayerTypes q8{kQ8, kQ8, kF32, kQ8, kQ8, kQ8, kQ8};
    check_stack("a shared expert", sparse, {q8, q8}, {{12}, 2, 0, kBatchTolerance}, StepShape(3));
});

const Check types("programs: every type", [] {
    constexpr ggml_type kIq3 = GGML_TYPE_IQ3_XXS, kF16 = GGML_TYPE_F16, kBf16 = GGML_TYPE_BF16;
    const LayerTypes first{GGML_TYPE_Q5_K, GGML_TYPE_Q4_0, kBf16, kIq3, kIq3, GGML_TYPE_Q3_K, kQ6};
    const LayerTypes second{kF16,           GGML_TYPE_IQ4_NL, kQ8,           GGML_TYPE_Q2_K,
                            GGML_TYPE_Q2_K, GGML_TYPE_MXFP4,  GGML_TYPE_Q5_0};
    const LayerTypes third{GGML_TYPE_IQ3_S, GGML_TYPE_IQ4_XS, kF32, kF16, kF16, kBf16, kF32};
    check_stack("quantised", {}, {first, second}, {{12}});
    check_stack("floats", {256, 1, 2, 4, 1, 64, 64}, {third}, {{6}});
    constexpr ggml_type kFp4 = GGML_TYPE_NVFP4, kIq2 = GGML_TYPE_IQ2_XS;
    const LayerTypes two_bit{GGML_TYPE_IQ2_XXS, GGML_TYPE_Q4_1, kF32, kIq2, kIq2,
                             GGML_TYPE_IQ1_S,   GGML_TYPE_IQ2_S};
    const LayerTypes scaled{kFp4, GGML_TYPE_Q5_1, kF32, GGML_TYPE_IQ1_M, kFp4, kFp4, kFp4};
    check_stack("two bits", {}, {two_bit}, {{6}});
    check_stack("scales", {256, 1, 2, 0, 0, 512}, {scaled}, {{6}, 1, 8});
    LayerTypes unlike;
    unlike.up = kQ6;
    check_stack("unlike gate and up", {}, {unlike}, {{6}});
});

const Check shapes("programs: many shapes", [] {
    const LayerTypes q8{kQ8, kQ8, kF32, kQ8, kQ8, kQ8, kQ8};
    check_stack("ragged chunks", {320, 1, 3, 12, 3, 320, 320}, {q8}, {{6}});
    check_stack("no shared expert", {256, 2, 6, 40, 10, 64, 0, true}, {q8}, {{6}});
    check_stack("more than a program holds", {}, std::vector<LayerTypes>(6), {{25, 10}});
});

// Several slices, segments, rounds and laps of the ring.
const Check wide("programs: wide inputs", [] {
    LayerTypes unlike;
    unlike.gate = GGML_TYPE_Q5_K, unlike.down = GGML_TYPE_MXFP4;
    check_stack("dense", {256, 1, 2, 0, 0, 6912}, {{}}, {{6}, 1, 2001});
    check_stack("ragged and unlike", {256, 1, 2, 0, 0, 6208}, {unlike}, {{6}, 1, 8});
    check_stack("experts", {256, 2, 10, 8, 6, 1024, 1024}, {{}}, {{6}});
});

const Check long_rows("programs: long rows with a norm", [] {
    const LayerTypes types{kQ4, kQ8, GGML_TYPE_BF16, GGML_TYPE_Q3_K, GGML_TYPE_Q3_K, kQ8, kQ8};
    check_stack("two slices", {6400, 1, 1, 4, 1, 64, 64}, {types}, {{6}});
});

// What follows such an op starts from memory, and not from the exchange.
const Check gaps("programs: ops that are not covered", [] {
    LayerTypes unlike;
    unlike.up = GGML_TYPE_F16;
    check_stack("floats beside quantised weights", {}, {{}, unlike, {}}, {{10, 6}});
});

// A program that took such bits for a missing result would never end.
const Check nans("programs: inputs with all bits set", [] {
    LayerStack stack({}, {{}});
    const auto y = stack.run(Buffer<float>(256).read(), {{}}, true)[0];
    expect("they give NaN", std::all_of(y.begin(), y.end(), [](float x) { return std::isnan(x); }));
});

// ctest repeats this one on the emulator with 28 to 170 multiprocessors.
const Check sizes("programs: any number of blocks", [] {
    check_stack("experts", {256, 4, 16, 16, 10, 256, 256}, {{}}, {{7}, 1, 1500});
    check_stack("drafts", {256, 2, 4, 16, 4, 256, 0}, {{}}, {{6}}, {{3, true}});
});

// A lone token's program may have fewer blocks than the next.
const Check turns("programs: any number of tokens in turn", [] {
    LayerStack stack({256, 1, 2, 8, 2, 256, 0}, {{}});
    const auto tokens = random_floats(3 * 256);
    const auto first = stack.run(tokens, StepShape(3), true);
    stack.run(tokens, {{}}, true);
    expect("the exchange is left in order", stack.run(tokens, StepShape(3), true) == first);
});

#ifndef QN_EMULATED
const Check full_size("programs: full size", [] {
    check_stack("80B", k80B, {kLight, kHeavy, kLowBit}, {{18}, 3});
    check_stack("27B", k27B, {kHeavy}, {{6}, 2, 248320});
    check_stack("4B", k4B, {kLowBit}, {{6}, 2, 4000});
    check_stack("122B", k122B, {kHeavy}, {{6}, 2});
    // Halves could tip a close choice, so here every expert is used.
    const LayerShape all_8{2048, 16, 32, 8, 8, 512, 512}, all_12{2048, 16, 32, 12, 12, 512, 512};
    check_stack("drafts", all_8, {kLight, kHeavy}, {{12}, 2, 0, kBatchTolerance}, {{4, true}});
    check_stack("the most drafts", all_8, {kHeavy}, {{6}, 2, 0, kBatchTolerance},
                {{kProgramTokens, true}});
    check_stack("sequences", all_12, {kHeavy, kLowBit}, {{12}, 2, 0, kBatchTolerance},
                StepShape(3));
    check_stack("397B", k397B, {kLowBit}, {{6}, 2});
});

// Two programs that each got some of the multiprocessors would wait for ever.
const Check streams("programs: streams that compete", [] {
    const std::vector<LayerTypes> layers(6);
    const LayerStack stacks[] = {{{}, layers}, {{}, layers}, {{}, layers}};
    std::vector<std::pair<Stream, GraphExec>> runs;
    for (const LayerStack& stack : stacks) {
        Stream stream = make_stream();
        GraphExec steps = capture(stream.get(), [&] {
            for (int i = 0; i < 8; ++i) stack.step(true, stream.get());
        });
        runs.emplace_back(std::move(stream), std::move(steps));
    }
    check(cudaDeviceSynchronize(), "fill the stacks");
    for (int i = 0; i < 50; ++i) {
        for (const auto& [stream, steps] : runs)
            check(cudaGraphLaunch(steps.get(), stream.get()), "launch the steps");
    }
    expect("they all end", cudaDeviceSynchronize() == cudaSuccess);
});

#endif

}  // namespace
}  // namespace qn::cuda
