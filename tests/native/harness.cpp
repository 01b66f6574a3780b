// Usage: PROGRAM [part of a test's name]
#include "harness.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace qn::test {
namespace {

struct Test {
    const char* name;
    void (*body)(cpu::Isa);
};

std::vector<Test>& tests() {
    static std::vector<Test> all;
    return all;
}

int n_failures;
uint64_t random_state;

}  // namespace

bool enrol(const char* name, void (*body)(cpu::Isa)) {
    tests().push_back({name, body});
    return true;
}

void expect(bool condition, const std::string& what) {
    if (condition) return;
    ++n_failures;
    std::printf("    failed: %s\n", what.c_str());
}

void expect_close(const std::vector<float>& actual, const std::vector<double>& expected,
                  double tolerance, const std::string& what) {
    if (actual.size() != expected.size()) return expect(false, what + ": the sizes differ");
    double error = 0, largest = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
        const double difference = std::abs(actual[i] - expected[i]);
        error = std::isnan(difference) ? HUGE_VAL : std::max(error, difference);
        largest = std::max(largest, std::abs(expected[i]));
    }
    char figures[80];
    std::snprintf(figures, sizeof figures, ": error %.3g in values up to %.3g", error, largest);
    expect(error <= tolerance * largest, what + figures);
}

std::vector<float> uniform(size_t count, float low, float high) {
    std::vector<float> values(count);
    for (float& value : values) {
        random_state = random_state * 6364136223846793005u + 1442695040888963407u;
        value = low + (high - low) * float(random_state >> 40) * 0x1p-24f;
    }
    return values;
}

}  // namespace qn::test

int main(int argc, char** argv) {
    using namespace qn::test;
    int n_run = 0;
    for (const Test& test : tests()) {
        if (argc > 1 && !std::strstr(test.name, argv[1])) continue;
        for (qn::cpu::Isa isa : qn::cpu::supported_isas()) {
            const int before = n_failures;
            random_state = 1;
            test.body(isa);
            std::printf("%s %s [%s]\n", n_failures == before ? "ok    " : "FAILED", test.name,
                        qn::cpu::isa_name(isa));
            std::fflush(stdout);
            ++n_run;
        }
    }
    if (n_run == 0) std::printf("No test has such a name.\n");
    return n_failures > 0 || n_run == 0;
}
