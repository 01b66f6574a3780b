// Where weights go, for devices that the machine need not have.
#include "harness.h"
#include "model/page_ranges.h"
#include "model/placement.h"

using namespace qn;
using namespace qn::test;

namespace {

bool are(const std::vector<AddressRange>& ranges, const std::vector<AddressRange>& expected) {
    return std::equal(ranges.begin(), ranges.end(), expected.begin(), expected.end(),
                      [](auto& a, auto& b) { return a.first == b.first && a.end == b.end; });
}

}  // namespace

QN_TEST(mapped_ranges_leave_out_what_the_device_does_not_use) {
    // Two layers in the order of use, each with 9,000 bytes of experts between its other weights.
    const std::vector<AddressRange> weights{
        {1032, 1500}, {10900, 11300}, {1500, 1900}, {11320, 11800}, {20800, 21050}};
    expect(are(page_ranges(weights, 1000), {{1000, 1900}, {10000, 11800}, {20000, 21050}}),
           "the experts' pages are in no range");
    expect(are(page_ranges({{0, 10}, {1990, 2000}, {2999, 3001}}, 1000), {{0, 3001}}),
           "adjacent pages make one range");
    expect(are(page_ranges({{100, 9000}, {100, 5000}, {4000, 6000}}, 1000), {{0, 9000}}),
           "weights may overlap, as merged experts do");
}

QN_TEST(the_prediction_blocks_experts_follow_the_last_layers) {
    const Device gpu{nullptr, DeviceKind::metal, 0, "metal:0"};
    const Device* const cpu = &cpu_device();
    const Recipe expert{nullptr, {}, /*layer=*/2, /*routed=*/true, /*predicts=*/true};
    const Recipe dense{nullptr, {}, /*layer=*/2, /*routed=*/false, /*predicts=*/true};
    const auto holds = [&](const Placement& placement, const Device* experts) {
        return &placement.device_of(expert) == experts && &placement.device_of(dense) == &gpu;
    };
    expect(holds({{&gpu, &gpu, &gpu}, 1}, &gpu), "on the GPU");
    expect(holds({{&gpu, &gpu, &gpu}, 2}, cpu), "in RAM by n_cpu_moe");
    expect(holds({{cpu, cpu, &gpu}, 0}, cpu), "in RAM with the whole layer");
}
