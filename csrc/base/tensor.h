// Shapes are written as ggml holds them, fastest dimension first: [n_embd, tokens].
#pragma once

#include <ggml.h>

#include <cstdint>

namespace qn {

using Tensor = ggml_tensor*;

struct Shape {
    int64_t n0 = 1, n1 = 1, n2 = 1, n3 = 1;
};

template <class T>
constexpr T ceil_div(T n, T divisor) {
    return (n + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T n, T multiple) {
    return ceil_div(n, multiple) * multiple;
}

// The address of a row, on whichever device holds the tensor. Valid once the graph is allocated.
template <class T = float>
T* row(const ggml_tensor* t, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<T*>(static_cast<char*>(t->data) + i1 * t->nb[1] + i2 * t->nb[2] +
                                i3 * t->nb[3]);
}

// Of one matrix, such as an expert's, without what lies between it and the next.
inline size_t matrix_bytes(const ggml_tensor* t) { return t->nb[1] * t->ne[1]; }

// Floats from one row of an activation to the next.
inline int64_t row_stride(const ggml_tensor* t) { return int64_t(t->nb[1] / sizeof(float)); }

}  // namespace qn
