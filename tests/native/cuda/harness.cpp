#include "harness.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

namespace qn::test {
namespace {

struct Entry {
    std::string name;
    void (*run)();
    bool is_benchmark;
};

std::vector<Entry>& entries() {
    static std::vector<Entry> all;
    return all;
}

std::mt19937_64 generator;
int n_failures = 0;

}  // namespace

Check::Check(const char* name, void (*run)()) { entries().push_back({name, run, false}); }
Benchmark::Benchmark(const char* name, void (*run)()) { entries().push_back({name, run, true}); }

std::vector<float> random_floats(size_t n, float deviation, float mean) {
    std::vector<float> values(n);
    for (float& value : values) {
        // The sum of four uniform numbers has a variance of a third.
        const uint64_t r = generator();
        const auto sum = (r & 0xffff) + (r >> 16 & 0xffff) + (r >> 32 & 0xffff) + (r >> 48);
        value = mean + deviation * std::sqrt(3.f) * (float(sum) / 0xffff - 2);
    }
    return values;
}

void expect(const std::string& what, bool ok) {
    std::printf("%s %s\n", ok ? "ok  " : "FAIL", what.c_str());
    n_failures += !ok;
}

void expect_close(const std::string& what, const std::vector<float>& got,
                  const std::vector<double>& want, double tolerance) {
    if (got.size() != want.size()) return expect(what + ": the sizes differ", false);
    double difference = 0, norm = 1e-300;
    for (size_t i = 0; i < got.size(); ++i) {
        difference += (got[i] - want[i]) * (got[i] - want[i]);
        norm += want[i] * want[i];
    }
    const double error = std::sqrt(difference / norm);
    expect(join(what, ": error ", float(error)), error <= tolerance);
}

#ifdef QN_EMULATED
double measure(const std::string&, int, double, double, const std::function<void(void*, int)>&) {
    throw Error(QN_INVALID_ARGUMENT, "benchmarks need a GPU");
}
#else
double measure(const std::string& what, int n_calls, double bytes, double flops,
               const std::function<void(void*, int)>& run) {
    const auto ok = [](cudaError_t status) { cuda::check(status, "time a kernel"); };
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaEvent_t start, stop;
    ok(cudaDeviceSynchronize());
    ok(cudaStreamCreate(&stream));
    ok(cudaEventCreate(&start));
    ok(cudaEventCreate(&stop));
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (int call = 0; call < n_calls; ++call) run(stream, call);
    ok(cudaStreamEndCapture(stream, &graph));
    ok(cudaGraphInstantiateWithFlags(&replay, graph, 0));

    float milliseconds[7];
    for (float& elapsed : milliseconds) {
        ok(cudaEventRecord(start, stream));
        ok(cudaGraphLaunch(replay, stream));
        ok(cudaEventRecord(stop, stream));
        ok(cudaEventSynchronize(stop));
        ok(cudaEventElapsedTime(&elapsed, start, stop));
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
    cudaEventDestroy(start);
    cudaEventDestroy(stop);
    cudaStreamDestroy(stream);

    std::sort(std::begin(milliseconds), std::end(milliseconds));
    const double us = 1e3 * milliseconds[3] / n_calls;
    std::printf("%-60s %10.2f us %7.0f GB/s %7.1f TFLOP/s\n", what.c_str(), us, bytes / us / 1e3,
                flops / us / 1e6);
    return us;
}
#endif

}  // namespace qn::test

int main(int argc, char** argv) {
    using namespace qn::test;
    std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
    const bool benchmarks = argc > 1 && std::string(argv[1]) == "--bench";
    const std::string word = argc > 1 + benchmarks ? argv[1 + benchmarks] : "";
    int n_run = 0;
    for (const Entry& entry : entries()) {
        if (entry.is_benchmark != benchmarks || entry.name.find(word) == std::string::npos)
            continue;
        std::printf("== %s\n", entry.name.c_str());
        generator.seed(1);
        ++n_run;
        try {
            entry.run();
        } catch (const std::exception& error) {
            expect(error.what(), false);
        }
    }
    if (n_run == 0) expect("nothing is named " + word, false);
    std::printf("%d failures\n", n_failures);
    return n_failures ? 1 : 0;
}
