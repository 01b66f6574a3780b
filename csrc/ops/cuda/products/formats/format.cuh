// What a weight format is: a struct that decodes part of a chunk.
#pragma once

#include "ops/cuda/common.cuh"
#include "ops/cuda/products/weights.h"

namespace qn::cuda {

// 32 consecutive weights of a quantised format F, as unsigned bytes:
//   weight[i] = scale[i / F::kScaled] * (q[i] - F::kZero) - min[i / F::kScaled]
struct Group {
    uint32_t q[8];
    float scale[2];
    float min[2];
};

// A chunk takes kChunkBytes and starts on a multiple of kAlignment. Copies move 16-byte units, of
// which it touches up to kSpan bytes. In shared memory rows lie an odd number of units apart, which
// spreads them over the banks.
template <ggml_type kType_, int kChunkBytes_, int kAlignment_>
struct Format {
    static constexpr ggml_type kType = kType_;
    static constexpr int kChunkBytes = kChunkBytes_, kAlignment = kAlignment_;
    // Whether its blocks are chunks, so that no row ends within one.
    static constexpr bool kWhole =
        kType == GGML_TYPE_Q4_K || kType == GGML_TYPE_Q5_K || kType == GGML_TYPE_Q6_K;
    static constexpr int kSpan = round_up(kChunkBytes + 16 - kAlignment, 16), kPitch = kSpan | 16;
    static constexpr int kBookBytes = 0;  // of Codebooks, from the start
    // Whether files give it scales. Its blocks alone would then overflow sums of halves.
    static constexpr bool kTakesScale = kType == GGML_TYPE_NVFP4 || kType == GGML_TYPE_F8_E4M3;
};

// F::decode(chunk, quarter, half, books) gives group 2 quarter + half of a chunk in shared memory.
// A lane takes both halves of a quarter, and where they share loads the compiler merges them.
template <ggml_type kType, int kChunkBytes, int kAlignment, int kZero_, int kScaled_ = 32>
struct Quantized : Format<kType, kChunkBytes, kAlignment> {
    static constexpr int kZero = kZero_, kScaled = kScaled_;
    // Saves shifts: the q of a second half may come out this many times too large.
    static constexpr int kSecondGain = 1;
    // F::decode_across(chunk, quarter, half) gives the same scales, but its q[4 i + j] is word
    // `quarter` of the i-th 16 weights of that half of quarter j.
    static constexpr bool kHasAcross = false;
    static constexpr bool kQuantized = true, kHasMin = kZero == 0;
};

// F::load(p, w) reads 8 weights from an aligned address.
template <ggml_type kType, int kBytes_>
struct Floating : Format<kType, kChunk * kBytes_, 16> {
    static constexpr int kBytes = kBytes_;
    static constexpr bool kQuantized = false;
};

namespace format {

inline constexpr uint32_t kEachByte = 0x01010101, kNibbles = 15 * kEachByte;

// N words from an address with any alignment, through aligned loads.
template <int N>
class Words {
public:
    __device__ __forceinline__ explicit Words(const uint8_t* p) {
        const int skew = int(shared_address(p) % 4);
        shift_ = 8 * skew;
#pragma unroll
        for (int i = 0; i <= N; ++i) words_[i] = at<uint32_t>(p - skew + 4 * i);
    }

    // The 32 bits from bit `first` of word i on. Realigning takes a shift, so this one is free;
    // the two must add up to less than 32.
    __device__ __forceinline__ uint32_t operator()(int i, int first = 0) const {
        return __funnelshift_r(words_[i], words_[i + 1], shift_ + first);
    }

private:
    uint32_t words_[N + 1];
    int shift_;
};

__device__ __forceinline__ void load_aligned(const uint8_t* p, uint32_t (&words)[8]) {
    const uint4 a = at<uint4>(p), b = at<uint4>(p + 16);
    words[0] = a.x, words[1] = a.y, words[2] = a.z, words[3] = a.w;
    words[4] = b.x, words[5] = b.y, words[6] = b.z, words[7] = b.w;
}

__device__ __forceinline__ float load_half(const uint8_t* p) { return __half2float(at<__half>(p)); }

// Moves bit `from` of each byte to bit `to`, and clears the others.
__device__ __forceinline__ uint32_t move_bit(uint32_t bytes, int from, int to) {
    return __funnelshift_r(bytes, bytes, from - to) & kEachByte << to;
}

#define QN_DECODE                                                                               \
    static __device__ __forceinline__ Group decode(const uint8_t* chunk, int quarter, int half, \
                                                   [[maybe_unused]] const Codebooks* books)

}  // namespace format
}  // namespace qn::cuda
