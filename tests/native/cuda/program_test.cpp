// Programs against the same ops in a kernel each, which the other tests hold to float64.
#include <algorithm>
#include <cmath>

#include "layer_stack.h"
#ifndef QN_EMULATED
#include "runtime/cuda/handles.h"
#endif

namespace qn::cuda {
namespace {

using namespace test;

// Both round a product's input to 16 bits, which a last bit before can tip either way.
constexpr double kTolerance = 2e-4;

struct Expected {
    std::vector<size_t> lengths;  // of the programs that the layers must become
    int n_tokens = 1, n_vocab = 0;
};

void check_stack(const std::string& name, const LayerShape& shape,
                 const std::vector<LayerTypes>& layers, const Expected& expected) {
    const LayerStack stack(shape, layers, expected.n_vocab);
    std::vector<std::vector<float>> tokens;
    for (int i = 0; i < expected.n_tokens; ++i) tokens.push_back(random_floats(shape.n_embd));
    const auto want = stack.run(tokens, false), got = stack.run(tokens, true);
    for (size_t i = 0; i < want.size(); ++i) {
        expect_close(join(name, ", result ", i), got[i], {want[i].begin(), want[i].end()},
                     kTolerance);
    }
    if (tokens.size() > 1)
        expect("a second run gives the same bits", stack.run(tokens, true) == got);
    expect(name + " has the expected programs", stack.step(true) == expected.lengths);
}

const Check tokens("programs: several tokens", [] {
    expect("the GPU runs programs", runs_programs());
    check_stack("two layers", {}, {{}, {}}, {{12}, 3});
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
    check_stack("experts", {256, 1, 10, 8, 6, 1024, 1024}, {{}}, {{6}});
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
    const LayerStack stack({}, {{}});
    const auto y = stack.run({Buffer<float>(256).read()}, true)[0];
    expect("they give NaN", std::all_of(y.begin(), y.end(), [](float x) { return std::isnan(x); }));
});

// ctest repeats this one on the emulator with 28 to 170 multiprocessors.
const Check sizes("programs: any number of blocks", [] {
    check_stack("experts", {256, 4, 16, 16, 10, 256, 256}, {{}}, {{7}, 1, 1500});
});

#ifndef QN_EMULATED
const Check full_size("programs: full size", [] {
    check_stack("80B", k80B, {kLight, kHeavy, kLowBit}, {{18}, 3});
    check_stack("27B", k27B, {kHeavy}, {{6}, 2, 248320});
    check_stack("4B", k4B, {kLowBit}, {{6}, 2, 4000});
    check_stack("122B", k122B, {kHeavy}, {{6}, 2});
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
