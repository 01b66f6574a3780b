// One token through four layers of each model, and where the time goes.
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "layer_stack.h"

void dump_trace(int) __attribute__((weak)); //SWEEP
namespace qn::cuda {
namespace {

using namespace test;

constexpr int kLayers = 4;  // more than L2 holds

void time_layers(const std::string& name, const LayerShape& shape, const LayerTypes& even = kLight,
                 const LayerTypes& odd = kHeavy) {
    const LayerStack stack(shape, {even, odd, even, odd});
    if (!getenv("QSWEEP")) measure(name + ", a kernel for each op", 8, stack.weight_bytes(), 0,
            [&](void* stream, int) { stack.step(false, stream); });
    std::istringstream sweep(getenv("QSWEEP") ? getenv("QSWEEP") : "-"); //SWEEP
    for (std::string item; sweep >> item;) { //SWEEP
    for (auto k : {"QF","QP","QW","QX","QY"}) unsetenv(k); //SWEEP
    std::istringstream kv(item); for (std::string one; std::getline(kv, one, ',');) if (one.size() > 1) setenv((std::string("Q") + one[0]).c_str(), one.c_str() + 1, 1); //SWEEP
    const Buffer<uint64_t> stamps(stack.n_ops());
    measure(name + ", a program " + item, 8, stack.weight_bytes(), 0,
            [&](void* stream, int) { stack.step(true, stream, stamps.data()); });

    const std::vector<uint64_t> starts = stamps.read();
    const size_t layer_ops = starts.size() / kLayers;
    std::printf("    us of each op in layers 1 and 2:");
    for (size_t op = layer_ops; op < 3 * layer_ops; ++op)
        std::printf(" %.1f", 1e-3 * double(starts[op + 1] - starts[op]));
    std::printf("\n");
    if (dump_trace) dump_trace(int(stack.n_ops())); //SWEEP
    } //SWEEP
}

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
const qn::test::Check rcx("rcx", [] { using namespace qn::test; LayerStack s({2048, 16, 32, 32, 10, 512, 512}, {kLight}); s.step(true); cudaDeviceSynchronize(); puts("ran"); }); //SWEEP
