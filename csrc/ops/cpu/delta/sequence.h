// One sequence's rows in the arrays of the delta rule alone.
#pragma once

#include <math.h>

#include "ops/cpu/delta/scan.h"

namespace qn::cpu::QN_ISA {

class Sequence {
public:
    Sequence(const DeltaRuleArgs& args, int index)
        : length(args.offsets ? int(args.offsets[index + 1] - args.offsets[index]) : args.n_tokens),
          args_(args),
          index_(index),
          batch_(args.offsets ? 0 : index),
          start_(args.offsets ? args.offsets[index] : 0) {}

    int chunk_length(int first) const { return length - first < kChunk ? length - first : kChunk; }

    // Where a value head's state lies in an array of states, which may be null.
    template <class T>
    T* state(T* states, int head) const {
        const DeltaHeads& heads = args_.heads;
        const int64_t size = int64_t(heads.key_dim) * heads.value_dim;
        return states ? states + (int64_t(index_) * heads.n_value + head) * size : nullptr;
    }

    // Reads `width` elements, and fills up to `padded` with zeros.
    void read(const HeadArray& array, int token, int head, int width, float* to, int padded) const {
        const char* from = address(array, token, head);
        if (!array.bf16)
            return copy_padded(reinterpret_cast<const float*>(from), width, to, padded);
        int i = 0;
        for (; i + kLanes <= width; i += kLanes) store(to + i, load_bf16(from + 2 * i));
        for (; i < padded; ++i) to[i] = i < width ? widen(from + 2 * i) : 0;
    }

    float read(const HeadArray& array, int token, int head) const {
        const char* from = address(array, token, head);
        return array.bf16 ? widen(from) : *reinterpret_cast<const float*>(from);
    }

    void write(const float* from, int width, const HeadArray& array, int token, int head) const {
        char* to = address(array, token, head);
        if (array.bf16) {
            for (int i = 0; i < width; ++i) reinterpret_cast<uint16_t*>(to)[i] = narrow(from[i]);
        } else {
            std::memcpy(to, from, width * sizeof(float));
        }
    }

    // The factor that takes a row of q or k as given to the rule's, `scale` aside.
    float norm_factor(const float* row, int padded) const {
        return args_.normalize ? 1 / sqrtf(dot(row, row, padded) + kDeltaNormEps) : 1;
    }

    void read_keys(int first, int head, ChunkKeys& keys) const {
        for (int t = 0; t < chunk_length(first); ++t) {
            float *q = keys.q[t], *k = keys.k[t];
            read(args_.in.q, first + t, head, args_.heads.key_dim, q, keys.width);
            read(args_.in.k, first + t, head, args_.heads.key_dim, k, keys.width);
            scale_row(q, args_.scale * norm_factor(q, keys.width), q, keys.width);
            if (args_.normalize) scale_row(k, norm_factor(k, keys.width), k, keys.width);
        }
    }

    void read_gates(int first, int head, ChunkValues& values) const {
        for (int t = 0; t < chunk_length(first); ++t) {
            values.g[t] = read(args_.in.g, first + t, head);
            values.beta[t] = read(args_.in.beta, first + t, head);
        }
    }

    void read_values(const HeadArray& array, int first, int head, Matrix to, int padded) const {
        for (int t = 0; t < chunk_length(first); ++t) {
            read(array, first + t, head, args_.heads.value_dim, to[t], padded);
        }
    }

    void write_values(Matrix from, const HeadArray& array, int first, int head) const {
        for (int t = 0; t < chunk_length(first); ++t) {
            write(from[t], args_.heads.value_dim, array, first + t, head);
        }
    }

    // The chunk may lie outside the sequence.
    void look_ahead(const HeadArray& array, int first, int head, int width,
                    Lookahead& ahead) const {
        if (first < 0 || first >= length) return;
        ahead.add(address(array, first, head), width * element_size(array),
                  array.token_stride * element_size(array), chunk_length(first));
    }

    const int length;

private:
    static int64_t element_size(const HeadArray& array) { return array.bf16 ? 2 : 4; }

    static float widen(const char* from) {
        const uint32_t bits = uint32_t(*reinterpret_cast<const uint16_t*>(from)) << 16;
        float x;
        std::memcpy(&x, &bits, sizeof x);
        return x;
    }

    // To the nearest bfloat16, ties to even.
    static uint16_t narrow(float x) {
        uint32_t bits;
        std::memcpy(&bits, &x, sizeof bits);
        return uint16_t(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }

    char* address(const HeadArray& array, int token, int head) const {
        const int64_t element = batch_ * array.batch_stride +
                                (start_ + token) * array.token_stride + head * array.head_stride;
        return static_cast<char*>(array.data) + element * element_size(array);
    }

    const DeltaRuleArgs& args_;
    const int index_, batch_;
    const int64_t start_;
};

}  // namespace qn::cpu::QN_ISA
