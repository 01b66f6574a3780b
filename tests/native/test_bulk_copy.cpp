// The copy that feeds uploads, in both of its ways.
#include <algorithm>
#include <cstdint>

#include "base/bulk_copy.h"
#include "harness.h"

using namespace qn::test;

QN_TEST(bulk_copies_are_exact_at_any_size_and_alignment) {
    constexpr size_t kRoom = 3 << 20;
    std::vector<char> from(kRoom), to(kRoom);
    for (size_t i = 0; i < kRoom; ++i) from[i] = char(1 + uint32_t(i * 2654435761u) % 255);
    qn::BulkCopier copier;
    // Enough in all to get past both trials.
    for (size_t round = 0; round < 30; ++round) {
        for (size_t size : {round, 16384 + round, kRoom - 4099 * (round + 1)}) {
            const size_t source = round * 7, target = 1 + round * 5;
            std::fill_n(to.begin(), target + size + 1, 0);
            copier.copy(&to[target], &from[source], size);
            expect(std::equal(&from[source], &from[source + size], &to[target]),
                   "the bytes arrive");
            expect(to[target - 1] == 0 && to[target + size] == 0, "their neighbours stay");
        }
    }
}
