// The formats of the KV cache. A block is kHeadMultiple elements.
#pragma once

#include "ops/cpu/attention/kernels.h"
#include "ops/cpu/worker.h"

namespace qn::cpu::QN_ISA {

struct F16Block {
    static constexpr int kBytes = 2 * kHeadMultiple;

    QN_INLINE explicit F16Block(const char* data) : data_(data) {}
    QN_INLINE Floats operator[](int i) const { return load_f16(data_ + 2 * i); }

    static void encode(const float* from, char* to) {
        for (int i = 0; i < kHeadMultiple; i += kLanes) store_f16(to + 2 * i, load(from + i));
    }

private:
    const char* data_;
};

// An F16 scale, then a signed byte for each element.
struct Q8Block {
    static constexpr int kBytes = 2 + kHeadMultiple;

    QN_INLINE explicit Q8Block(const char* data) : data_(data + 2), scale_(splat_f16(data)) {}
    QN_INLINE Floats operator[](int i) const { return load_i8(data_ + i) * scale_; }

    static void encode(const float* from, char* to) {
        Floats sizes = zero(), poison = zero();
        for (int i = 0; i < kHeadMultiple; i += kLanes) {
            const Floats x = load(from + i);
            sizes = max(sizes, max(x, zero() - x));
            poison = fma(x, zero(), poison);
        }
        // An element that is not finite makes the scale NaN, so that the fault stays visible.
        const float largest = max_of(sizes) + sum_of(poison);
        uint16_t scale[kLanes];
        store_f16(scale, splat(largest / 127));
        std::memcpy(to, scale, 2);
        if (!(largest > 1e-30f)) return void(std::memset(to + 2, 0, kHeadMultiple));

        float steps[kHeadMultiple];
        for (int i = 0; i < kHeadMultiple; i += kLanes) {
            store(steps + i, nearest(load(from + i) * splat(127 / largest)));
        }
        for (int i = 0; i < kHeadMultiple; ++i) to[2 + i] = char(int(steps[i]));
    }

private:
    const char* data_;
    Floats scale_;
};

// The rows of one KV head of one sequence.
struct HeadRows {
    HeadRows(const CacheRows& cache, int seq, int head, int dim)
        : quantized(cache.quantized),
          dim(dim),
          bytes(dim / kHeadMultiple * (quantized ? Q8Block::kBytes : F16Block::kBytes)),
          stride(cache.row_bytes),
          pages_(cache.pages + int64_t(seq) * cache.list_size),
          offset_(cache.offset + head * bytes) {}

    // Rows are `stride` apart up to the end of their page.
    QN_INLINE char* operator[](unsigned position) const {
        return pages_[position / kPageTokens] + offset_ + position % kPageTokens * stride;
    }

    void read(int position, float* to) const {
        quantized ? decode<Q8Block>((*this)[position], to)
                  : decode<F16Block>((*this)[position], to);
    }

    void write(const float* from, int position) const {
        quantized ? encode<Q8Block>(from, (*this)[position])
                  : encode<F16Block>(from, (*this)[position]);
    }

    const bool quantized;
    const int dim;
    const int64_t bytes, stride;

private:
    template <class Block>
    QN_INLINE void decode(const char* from, float* to) const {
        for (const float* end = to + dim; to < end; to += kHeadMultiple, from += Block::kBytes) {
            const Block block(from);
            for (int i = 0; i < kHeadMultiple; i += kLanes) store(to + i, block[i]);
        }
    }

    template <class Block>
    QN_INLINE void encode(const float* from, char* to) const {
        for (int i = 0; i < dim; i += kHeadMultiple, to += Block::kBytes)
            Block::encode(from + i, to);
    }

    char* const* const pages_;
    const int64_t offset_;
};

}  // namespace qn::cpu::QN_ISA
