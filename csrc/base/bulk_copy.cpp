#include "base/bulk_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#define QN_STREAMING_STORES
#endif

namespace qn {
namespace {

// A core is limited by the misses that it has in flight, and its prefetcher stops at each page's
// end. So this reads several pages side by side, asks for the next ones ahead, and spares the
// stores their reads.
void copy_past_cache(char* to, const char* from, size_t size) {
    size_t done = 0;
#ifdef QN_STREAMING_STORES
    constexpr size_t kLine = 64, kPage = 4096, kBatch = 4 * kPage;
    done = std::min(size, (kLine - uintptr_t(to) % kLine) % kLine);
    std::memcpy(to, from, done);
    for (; size - done >= kBatch; done += kBatch) {
        const size_t ahead = size - done >= 2 * kBatch ? kBatch : 0;
        for (size_t line = done; line < done + kPage; line += kLine) {
            for (size_t i = line; i < line + kBatch; i += kPage) {
                _mm_prefetch(from + i + ahead, _MM_HINT_T1);
                const auto* in = reinterpret_cast<const __m128i*>(from + i);
                auto* out = reinterpret_cast<__m128i*>(to + i);
                for (int j = 0; j < 4; ++j) _mm_stream_si128(out + j, _mm_loadu_si128(in + j));
            }
        }
    }
    _mm_sfence();
#endif
    std::memcpy(to + done, from + done, size - done);
}

}  // namespace

void BulkCopier::copy(char* to, const char* from, size_t size) {
    constexpr size_t kTrialBytes = 32 << 20, kPeriod = 64 * kTrialBytes;
    if (copied_ >= kPeriod) *this = {};
    const bool is_trial = copied_ < 2 * kTrialBytes;
    const bool bypasses = is_trial
                              ? copied_ < kTrialBytes
                              : bypassing_.time * plain_.bytes < plain_.time * bypassing_.bytes;
    const auto start = std::chrono::steady_clock::now();
    bypasses ? copy_past_cache(to, from, size) : void(std::memcpy(to, from, size));
    // A trial's first half only lets the caches settle.
    if (is_trial && copied_ % kTrialBytes >= kTrialBytes / 2) {
        Trial& trial = bypasses ? bypassing_ : plain_;
        trial.time += std::chrono::steady_clock::now() - start;
        trial.bytes += size;
    }
    copied_ += size;
}

}  // namespace qn
