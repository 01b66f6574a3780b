// Table look-ups on x86, one lane after another: faster than the gather instruction on AMD's
// processors and on many of Intel's.
#pragma once

namespace qn::cpu::QN_ISA {

// For each of the kCount indices in each of eight lanes, its entry. Loads are the limit, so a
// lane's indices are read together.
template <int kCount, int kLane = 0>
QN_INLINE void gather_lanes(const uint32_t* table, const char* lanes, __m256i (&entries)[kCount]) {
    constexpr int kBits = 32 / kCount;
    uint32_t indices;
    std::memcpy(&indices, lanes + 4 * kLane, sizeof indices);
    QN_UNROLL
    for (int i = 0; i < kCount; ++i) {
        const __m256i entry =
            _mm256_set1_epi32(int(table[indices >> kBits * i & ((1u << kBits) - 1)]));
        entries[i] = kLane == 0 ? entry : _mm256_blend_epi32(entries[i], entry, 1 << kLane);
    }
    if constexpr (kLane < 7) gather_lanes<kCount, kLane + 1>(table, lanes, entries);
}

}  // namespace qn::cpu::QN_ISA
