// A few lines of test harness, so that the kernels' tests cross-compile with nothing installed.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ops/cpu/isa.h"

namespace qn::test {

bool enrol(const char* name, void (*body)(cpu::Isa));

// Fails the running test, which goes on, unless the condition holds.
void expect(bool condition, const std::string& what);

// Likewise, unless the largest error is within `tolerance` of the largest expected magnitude.
void expect_close(const std::vector<float>& actual, const std::vector<double>& expected,
                  double tolerance, const std::string& what);

// Every test draws the same numbers, whichever tests ran before it.
std::vector<float> uniform(size_t count, float low = -1, float high = 1);

}  // namespace qn::test

// Defines a test, which runs once for each `isa` that the processor has.
#define QN_TEST(name)                                                 \
    static void name(qn::cpu::Isa);                                   \
    static const bool name##_enrolled = qn::test::enrol(#name, name); \
    static void name([[maybe_unused]] qn::cpu::Isa isa)
