// A step through four layers of each model, and where the time goes.
#include <cstdio>

#include "layer_stack.h"

namespace qn::cuda {
namespace {

using namespace test;

constexpr int kLayers = 4;  // more than L2 holds

void time_step(const std::string& name, const LayerStack& stack) {
    measure(name + ", a kernel for each op", 8, stack.weight_bytes(), 0,
            [&](void* stream, int) { stack.step(false, stream); });
    const Buffer<uint64_t> stamps(stack.n_ops());
    measure(name + ", a program", 8, stack.weight_bytes(), 0,
            [&](void* stream, int) { stack.step(true, stream, stamps.data()); });

    const std::vector<uint64_t> starts = stamps.read();
    const size_t layer_ops = starts.size() / kLayers;
    std::printf("    us of each op in layers 1 and 2:");
    for (size_t op = layer_ops; op < 3 * layer_ops; ++op)
        std::printf(" %.1f", 1e-3 * double(starts[op + 1] - starts[op]));
    std::printf("\n");
}

void time_layers(const std::string& name, const LayerShape& shape, const LayerTypes& even = kLight,
                 const LayerTypes& odd = kHeavy) {
    time_step(name, LayerStack(shape, {even, odd, even, odd}));
}

void time_tokens(const std::string& name, const LayerShape& shape) {
    LayerStack stack(shape, {kLight, kHeavy, kLight, kHeavy});
    for (const int n_tokens : {2, 3, 4, 6, 8}) {
        stack.set_step({{n_tokens, true}});
        time_step(join(name, ", a span of ", n_tokens), stack);
    }
    stack.set_step(StepShape(4));
    time_step(name + ", 4 sequences", stack);
}

const Benchmark several("programs: several tokens", [] {
    time_tokens("35B", k35B);
    time_tokens("80B", k80B);
});

const Benchmark dense("programs: dense layers", [] {
    time_layers("4B", k4B);
    time_layers("9B", k9B);
    time_layers("27B", k27B);
    time_layers("low-bit 27B", k27B, kLowBit, kLowBit);
});

const Benchmark sparse("programs: layers with experts", [] {
    time_layers("35B", k35B);
    time_layers("80B", k80B);
    time_layers("low-bit 80B", k80B, kLowBit, kLowBit);
    time_layers("122B", k122B);
});

}  // namespace
}  // namespace qn::cuda
