// The weight formats. Each is a struct that decodes part of a chunk; to add one, write its struct
// and name it in QN_FORMATS.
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
    static constexpr bool kQuantized = true, kHasMin = kZero == 0, kHasCodebook = kZero == 128;
};

// F::load(p, w) reads 8 weights from an aligned address.
template <ggml_type kType, int kBytes_>
struct Floating : Format<kType, kChunk * kBytes_, 16> {
    static constexpr int kBytes = kBytes_;
    static constexpr bool kQuantized = false, kHasCodebook = false;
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

// Looks up the 32 nibbles at p, low ones first, in a table that byte permutes hold in registers.
__device__ __forceinline__ void look_up_nibbles(const uint8_t* p, const uint8_t (&codebook)[16],
                                                uint32_t (&q)[8]) {
    const Words<4> words(p);
    const uint4 table = at<uint4>(codebook);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint32_t index = words(i) & 0x77777777;
        const uint32_t upper = (words(i) >> 1 & 0x44444444) | 0x32103210;
        const auto four = [&](int shift) {
            return __byte_perm(__byte_perm(table.x, table.y, index >> shift),
                               __byte_perm(table.z, table.w, index >> shift), upper >> shift);
        };
        q[i] = __byte_perm(four(0), four(16), 0x6420);
        q[i + 4] = __byte_perm(four(0), four(16), 0x7531);
    }
}

// Mirrors about 128 those of four biased bytes whose bit is set in the low nibble of `signs`.
__device__ __forceinline__ uint32_t negate(const uint8_t (&biased)[4], uint32_t signs) {
    const uint32_t ones = (signs & 15) * 0x00204081 & kEachByte;
    return (at<uint32_t>(biased) ^ ones * 255) + ones;
}

// A half times byte i, exactly and without a conversion: a byte under 0x4b is the float 2^23 +
// byte.
__device__ __forceinline__ float times_byte(float d, uint32_t bytes, int i) {
    return fmaf(d, __uint_as_float(__byte_perm(0x4b000000, bytes, 0x3004 + i)), -0x1p23f * d);
}

// The header of Q4_K and Q5_K: two halves, then eight scales and eight mins of 6 bits.
__device__ __forceinline__ void read_scale_and_min(const uint8_t* chunk, int quarter, int half,
                                                   Group& group) {
    const uint4 header = at<uint4>(chunk);
    // Bytes 0 and 1 become this quarter's scales, and bytes 2 and 3 its mins.
    const uint32_t pick = quarter % 2 ? 0x7632 : 0x5410;
    const uint32_t early = __byte_perm(header.y, header.z, pick);
    const uint32_t late = blend(kNibbles, __byte_perm(header.w, header.w >> 4, pick), early >> 2);
    const uint32_t fields = (quarter < 2 ? early : late) & 63 * kEachByte;
    const float2 d = unpack_f16(header.x);
    group.scale[0] = times_byte(d.x, fields, half);
    group.min[0] = times_byte(d.y, fields, 2 + half);
}

#define QN_DECODE                                                                               \
    static __device__ __forceinline__ Group decode(const uint8_t* chunk, int quarter, int half, \
                                                   [[maybe_unused]] const Codebooks* books)

// d; 16 bytes of nibbles
struct Q4_0 : Quantized<GGML_TYPE_Q4_0, 144, 4, 8> {
    QN_DECODE {
        const uint8_t* block = chunk + 18 * (2 * quarter + half);
        const Words<4> qs(block + 2);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = qs(i % 4, i / 4 * 4) & kNibbles;
        return group;
    }
};

// d; 32 fifth bits; 16 bytes of nibbles. Mixes use it for rows that K blocks do not divide.
struct Q5_0 : Quantized<GGML_TYPE_Q5_0, 176, 4, 16> {
    QN_DECODE {
        const uint8_t* block = chunk + 22 * (2 * quarter + half);
        const Words<5> words(block + 2);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t fifth = (words(0) >> 4 * i & 15) * 0x02040810 & 16 * kEachByte;
            group.q[i] = (words(1 + i % 4, i / 4 * 4) & kNibbles) | fifth;
        }
        return group;
    }
};

// d; 32 signed bytes
struct Q8_0 : Quantized<GGML_TYPE_Q8_0, 272, 4, 128> {
    static constexpr bool kHasCodebook = false;
    QN_DECODE {
        const uint8_t* block = chunk + 34 * (2 * quarter + half);
        const Words<8> qs(block + 2);
        Group group{{}, {load_half(block)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = qs(i) ^ 128 * kEachByte;
        return group;
    }
};

// 16 bytes of scale and min; 64 of 2-bit fields; d, dmin
struct Q2_K : Quantized<GGML_TYPE_Q2_K, 84, 4, 0, 16> {
    QN_DECODE {
        const uint8_t* qs = chunk + 16 + quarter / 2 * 32;
        const uint32_t scales = at<uint32_t>(chunk + 4 * quarter) >> 16 * half;
        const float2 d = unpack_f16(at<uint32_t>(chunk + 80));
        Group group{{},
                    {d.x * float(scales & 15), d.x * float(scales >> 8 & 15)},
                    {d.y * float(scales >> 4 & 15), d.y * float(scales >> 12 & 15)}};
        const int shift = quarter % 2 * 4 + 2 * half;
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] = at<uint32_t>(qs + 4 * i) >> shift & 3 * kEachByte;
        return group;
    }
};

// 32 bytes of third bits; 64 of 2-bit fields; 12 of 6-bit scales; d
struct Q3_K : Quantized<GGML_TYPE_Q3_K, 110, 2, 4, 16> {
    QN_DECODE {
        const Words<8> third(chunk), qs(chunk + 32 + quarter / 2 * 32);
        const uint32_t low = at<uint16_t>(chunk + 96 + quarter % 2 * 4 + 2 * half);
        const uint32_t high = at<uint16_t>(chunk + 104 + 2 * half);
        const uint32_t scales = (low >> quarter / 2 * 4 & 0x0f0f) | (high >> 2 * quarter & 0x0303)
                                                                        << 4;
        const float d = load_half(chunk + 108);
        Group group{{}, {d * float(int(scales & 255) - 32), d * float(int(scales >> 8) - 32)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.q[i] = (qs(i, quarter % 2 * 4 + 2 * half) & 3 * kEachByte) |
                         move_bit(third(i), 2 * quarter + half, 2);
        }
        return group;
    }
};

// The header; 128 bytes of nibbles
struct Q4_K : Quantized<GGML_TYPE_Q4_K, 144, 16, 0> {
    static constexpr int kSecondGain = 16;
    QN_DECODE {
        Group group{};
        read_scale_and_min(chunk, quarter, half, group);
        load_aligned(chunk + 16 + 32 * quarter, group.q);
#pragma unroll
        for (int i = 0; i < 8; ++i) group.q[i] &= kNibbles << 4 * half;
        return group;
    }
};

// The header; 32 bytes of fifth bits; 128 of nibbles
struct Q5_K : Quantized<GGML_TYPE_Q5_K, 176, 16, 0> {
    QN_DECODE {
        Group group{};
        uint32_t fifth[8];
        read_scale_and_min(chunk, quarter, half, group);
        load_aligned(chunk + 16, fifth);
        load_aligned(chunk + 48 + 32 * quarter, group.q);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.q[i] =
                blend(kNibbles, group.q[i] >> 4 * half, move_bit(fifth[i], 2 * quarter + half, 4));
        }
        return group;
    }
};

// 128 bytes of nibbles; 64 of the upper 2 bits; 16 signed scales; d
struct Q6_K : Quantized<GGML_TYPE_Q6_K, 210, 2, 32, 16> {
    QN_DECODE {
        const int side = quarter / 2, odd = quarter % 2;
        const Words<8> low(chunk + 64 * side + 32 * half);
        // Even quarters must shift their upper bits left, so they start two bytes early.
        const Words<8> high(chunk + 126 + 32 * side + 2 * odd);
        Group group = scales(chunk, quarter, half);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.q[i] = blend(kNibbles, low(i, 4 * odd),
                               high(i, 12 - 12 * odd + 2 * half) & 0x30 * kEachByte);
        }
        return group;
    }

    // In decode() two lanes read each word, and eight rows meet in the banks. Here neither happens.
    static constexpr bool kHasAcross = true;
    static __device__ __forceinline__ Group decode_across(const uint8_t* chunk, int quarter,
                                                          int half) {
        Group group = scales(chunk, quarter, half);
        const Words<45> words(chunk + 4 * quarter);  // of which the compiler loads half
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int part = i / 2, side = i % 2;
            const uint32_t high =
                blend(0x33 * kEachByte, words(32 + 8 * side + 4 * part, 2 * half), 0);
            const int low = 16 * side + 8 * half + 4 * part;
            group.q[4 * part + 2 * side] = blend(kNibbles, words(low), high << 4);
            group.q[4 * part + 2 * side + 1] = blend(kNibbles, words(low, 4), high);
        }
        return group;
    }

    static __device__ __forceinline__ Group scales(const uint8_t* chunk, int quarter, int half) {
        const int8_t* mine = &at<int8_t>(chunk + 192 + 4 * quarter + 2 * half);
        const float d = load_half(chunk + 208);
        return {{}, {d * float(mine[0]), d * float(mine[1])}, {}};
    }
};

// d; 16 bytes of indices
struct IQ4_NL : Quantized<GGML_TYPE_IQ4_NL, 144, 4, 128> {
    QN_DECODE {
        const uint8_t* block = chunk + 18 * (2 * quarter + half);
        Group group{{}, {load_half(block)}, {}};
        look_up_nibbles(block + 2, books->iq4, group.q);
        return group;
    }
};

// d; the upper 2 and the lower 4 bits of eight scales; 128 bytes of indices
struct IQ4_XS : Quantized<GGML_TYPE_IQ4_XS, 136, 8, 128> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const uint2 header = at<uint2>(chunk);
        const int scale = (header.y >> 4 * index & 15) | (header.x >> (16 + 2 * index) & 3) << 4;
        Group group{{}, {unpack_f16(header.x).x * float(scale - 32)}, {}};
        look_up_nibbles(chunk + 8 + 16 * index, books->iq4, group.q);
        return group;
    }
};

// An exponent; 16 bytes of indices into a table of doubled values
struct MXFP4 : Quantized<GGML_TYPE_MXFP4, 136, 2, 128> {
    QN_DECODE {
        const uint8_t* block = chunk + 17 * (2 * quarter + half);
        Group group{{}, {0.5f * __uint_as_float(uint32_t(*block) << 23)}, {}};
        look_up_nibbles(block + 1, books->fp4, group.q);
        return group;
    }
};

// d; 64 indices of four weights; for each group, four times 7 signs and a scale
struct IQ3_XXS : Quantized<GGML_TYPE_IQ3_XXS, 98, 2, 128> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const Words<2> qs(chunk + 2 + 8 * index);
        const uint32_t packed = Words<1>(chunk + 66 + 4 * index)(0);
        Group group{{}, {load_half(chunk) * (0.25f + 0.5f * float(packed >> 28))}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t seven = packed >> i / 2 * 7 & 127;
            const uint32_t signs = seven | __popc(seven) << 7;  // the eighth makes their count even
            group.q[i] = negate(books->iq3_xxs[qs(i / 4) >> i % 4 * 8 & 255], signs >> i % 2 * 4);
        }
        return group;
    }
};

// d; 64 indices of four weights; their ninth bits; 256 signs; eight scales of 4 bits
struct IQ3_S : Quantized<GGML_TYPE_IQ3_S, 110, 2, 128> {
    QN_DECODE {
        const int index = 2 * quarter + half;
        const Words<2> qs(chunk + 2 + 8 * index);
        const uint32_t ninth = chunk[66 + index], signs = Words<1>(chunk + 74 + 4 * index)(0);
        const int scale = chunk[106 + quarter] >> 4 * half & 15;
        Group group{{}, {load_half(chunk) * float(2 * scale + 1)}, {}};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t entry = (qs(i / 4) >> i % 4 * 8 & 255) | (ninth << (8 - i) & 256);
            group.q[i] = negate(books->iq3_s[entry], signs >> 4 * i);
        }
        return group;
    }
};

#undef QN_DECODE

struct F32 : Floating<GGML_TYPE_F32, 4> {
    static __device__ __forceinline__ void load(const uint8_t* p, float (&w)[8]) {
        uint32_t words[8];
        load_aligned(p, words);
#pragma unroll
        for (int i = 0; i < 8; ++i) w[i] = __uint_as_float(words[i]);
    }
};

template <ggml_type kType>
struct Float16 : Floating<kType, 2> {
    static __device__ __forceinline__ void load(const uint8_t* p, float (&w)[8]) {
        const uint4 v = at<uint4>(p);
        const uint32_t pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = kType == GGML_TYPE_F16
                                    ? unpack_f16(pairs[i])
                                    : make_float2(__uint_as_float(pairs[i] << 16),
                                                  __uint_as_float(pairs[i] & 0xffff0000));
            w[2 * i] = pair.x, w[2 * i + 1] = pair.y;
        }
    }
};

using F16 = Float16<GGML_TYPE_F16>;
using BF16 = Float16<GGML_TYPE_BF16>;

}  // namespace format

// The quarter of a chunk that a lane decodes, when `size` weights remain in the row. Past its end,
// where the input is zero, any finite weights will do.
template <class F>
__device__ __forceinline__ int own_quarter(int lane, int size) {
    return F::kWhole || (lane & 3) * kQuarter < size ? lane & 3 : 0;
}

// By the whole block, to shared memory.
__device__ __forceinline__ void copy_codebooks(const Codebooks* books, uint8_t* to) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < sizeof(Codebooks) / 16; i += blockDim.x) {
        at<uint4>(to + 16 * i) = reinterpret_cast<const uint4*>(books)[i];
    }
}

// clang-format off
#define QN_FORMATS(X)                                                   \
    X(Q4_0) X(Q5_0) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K)     \
    X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(IQ3_XXS) X(IQ3_S) X(F32) X(F16) X(BF16)
// clang-format on

// Calls visit(F{}) with the format of a supported type. Each warp branches once, around its whole
// loop, so that one kernel serves every mix of types.
template <class Visit>
__device__ __forceinline__ void with_format(ggml_type type, Visit visit) {
    switch (type) {
#define QN_CASE(F)         \
    case format::F::kType: \
        return visit(format::F{});
        QN_FORMATS(QN_CASE)
#undef QN_CASE
        default:
            __builtin_unreachable();
    }
}

}  // namespace qn::cuda
