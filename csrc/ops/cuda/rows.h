// An activation as the kernels see it.
#pragma once

#include <cstdint>

#include "base/tensor.h"

namespace qn::cuda {

struct Rows {
    const float* data = nullptr;
    int64_t stride = 0;

    constexpr const float* operator[](int64_t token) const { return data + token * stride; }
    constexpr Rows from_row(int64_t first) const { return {(*this)[first], stride}; }
    // The same rows without their first n elements.
    constexpr Rows from(int64_t n) const { return {data + n, stride}; }
};

inline Rows rows_of(const ggml_tensor* t) { return {row(t), row_stride(t)}; }

// Whether every row will start on a 16-byte boundary, once the graph is allocated.
inline bool has_aligned_rows(const ggml_tensor* t) { return (t->nb[1] | t->view_offs) % 16 == 0; }

}  // namespace qn::cuda
