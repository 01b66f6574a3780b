// Small float matrices in a thread's scratch memory: what the delta net and attention are made of.
#pragma once

#include "base/tensor.h"
#include "ops/cpu/simd.h"

namespace qn::cpu::QN_ISA {

// Matrices are padded to whole blocks of rows, and to blocks or panels of columns.
inline constexpr int kBlock = 16;
inline constexpr int kPanel = kLanes == 16 ? 32 : kLanes == 1 ? 4 : 16;
inline constexpr int kNarrowPanel = kPanel < kBlock ? kPanel : kBlock;

struct Matrix {
    float* data;
    int64_t stride;

    QN_INLINE float* operator[](int64_t row) const { return data + row * stride; }
    QN_INLINE Matrix from(int64_t row, int64_t column) const {
        return {data + row * stride + column, stride};
    }
};

// ---- Rows ----

QN_INLINE void clear(float* x, int64_t n) { std::memset(x, 0, size_t(n) * sizeof(float)); }

// Copies n floats, and fills up to `padded` with zeros.
QN_INLINE void copy_padded(const float* from, int n, float* to, int padded) {
    int i = 0;
    for (; i < n; i += kLanes) store(to + i, load_first(from + i, n - i));
    for (; i < padded; i += kLanes) store(to + i, zero());
}

// Here and below, n is a multiple of kLanes.
QN_INLINE float dot(const float* a, const float* b, int n) {
    Floats even = zero(), odd = zero();
    int i = 0;
    for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
        even = fma(load(a + i), load(b + i), even);
        odd = fma(load(a + i + kLanes), load(b + i + kLanes), odd);
    }
    if (i < n) even = fma(load(a + i), load(b + i), even);
    return sum_of(even + odd);
}

QN_INLINE void scale_row(const float* from, float factor, float* to, int n) {
    for (int i = 0; i < n; i += kLanes) store(to + i, load(from + i) * splat(factor));
}

// to += factor from
QN_INLINE void add_row(const float* from, float factor, float* to, int n) {
    for (int i = 0; i < n; i += kLanes) {
        store(to + i, fma(load(from + i), splat(factor), load(to + i)));
    }
}

// to[j][i] = from[i][j], for any sizes.
inline void transpose(Matrix from, int rows, int columns, Matrix to) {
    for (int i = 0; i < rows; i += kLanes) {
        for (int j = 0; j < columns; j += kLanes) {
            if (i + kLanes <= rows && j + kLanes <= columns) {
                Floats square[kLanes];
                QN_UNROLL
                for (int r = 0; r < kLanes; ++r) square[r] = load(from[i + r] + j);
                transpose(square);
                QN_UNROLL
                for (int r = 0; r < kLanes; ++r) store(to[j + r] + i, square[r]);
                continue;
            }
            for (int r = i; r < rows && r < i + kLanes; ++r) {
                for (int c = j; c < columns && c < j + kLanes; ++c) to[c][r] = from[r][c];
            }
        }
    }
}

// ---- Products ----

// The left factor. Its elements are broadcast one by one, so it may lie either way round.
struct Left {
    const float* data;
    int64_t row_step, depth_step;
    bool lower = false;  // square and zero above the diagonal
};

QN_INLINE Left as_is(Matrix m) { return {m.data, m.stride, 1}; }
QN_INLINE Left transposed(Matrix m) { return {m.data, 1, m.stride}; }
QN_INLINE Left lower(Matrix m) { return {m.data, m.stride, 1, true}; }

struct FloatMath {
    static QN_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
};

// The usual `start` and `finish` of a product.
struct FromZero {
    QN_INLINE Floats operator()(int, int) const { return zero(); }
};
struct From {
    Matrix m;
    QN_INLINE Floats operator()(int i, int j) const { return load(m[i] + j); }
};
struct Into {
    Matrix m;
    QN_INLINE void operator()(int i, int j, Floats x) const { store(m[i] + j, x); }
};

template <int kRows, int kVectors, class Math, class Start, class Finish>
QN_INLINE void multiply_tile(int row, int column, int depth, Left a, Matrix b, Start start,
                             Finish finish) {
    Floats sums[kRows][kVectors];
    QN_UNROLL
    for (int r = 0; r < kRows; ++r) {
        QN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = start(row + r, column + v * kLanes);
    }
    const float* left = a.data + row * a.row_step;
    const float* right = b.data + column;
    int remaining = a.lower ? row + kRows : depth;
    do {
        Floats across[kVectors];
        QN_UNROLL
        for (int v = 0; v < kVectors; ++v) across[v] = load(right + v * kLanes);
        QN_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Floats down = splat(left[r * a.row_step]);
            QN_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                sums[r][v] = Math::multiply_add(down, across[v], sums[r][v]);
            }
        }
        left += a.depth_step;
        right += b.stride;
    } while (--remaining);
    QN_UNROLL
    for (int r = 0; r < kRows; ++r) {
        QN_UNROLL
        for (int v = 0; v < kVectors; ++v) finish(row + r, column + v * kLanes, sums[r][v]);
    }
}

// finish(i, j, start(i, j) + (A B)[i][j...]) for each vector in the kBlock x kWidth elements from
// (row, column) on, in tiles that fill the registers.
template <int kWidth = kPanel, class Math = FloatMath, class Start, class Finish>
QN_INLINE void multiply_block(int row, int column, int depth, Left a, Matrix b, Start start,
                              Finish finish) {
    constexpr int kVectors = kWidth / kLanes, kFit = kRegisters * 3 / 4 / kVectors;
    constexpr int kRows = kFit >= 16 ? 16 : kFit >= 8 ? 8 : kFit >= 6 ? 5 : 2;
    const int end = row + kBlock;
    if constexpr (kRows == 5) {
        multiply_tile<6, kVectors, Math>(row, column, depth, a, b, start, finish);
        row += 6;
    }
    QN_NO_UNROLL
    for (; row < end; row += kRows) {
        multiply_tile<kRows, kVectors, Math>(row, column, depth, a, b, start, finish);
    }
}

// The same over whole matrices.
template <int kWidth = kPanel, class Start, class Finish>
QN_INLINE void multiply(int rows, int columns, int depth, Left a, Matrix b, Start start,
                        Finish finish) {
    QN_NO_UNROLL
    for (int column = 0; column < columns; column += kWidth) {
        for (int row = 0; row < rows; row += kBlock) {
            multiply_block<kWidth>(row, column, depth, a, b, start, finish);
        }
    }
}

}  // namespace qn::cpu::QN_ISA
