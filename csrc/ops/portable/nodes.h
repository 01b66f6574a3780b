// Small idioms of the portable tier.
#pragma once

#include <array>

#include "base/support.h"
#include "model/weights.h"
#include "ops/builder.h"

namespace qn::portable {

// `offset` and the strides of dimensions 1 to 3 count floats.
inline Tensor view(Builder& b, Tensor x, Shape shape, Shape strides, int64_t offset = 0) {
    constexpr size_t f = sizeof(float);
    return ggml_view_4d(b.ctx(), x, shape.n0, shape.n1, shape.n2, shape.n3, strides.n1 * f,
                        strides.n2 * f, strides.n3 * f, offset * f);
}

inline DeviceKind back_end(const Builder& b) { return lowering_kind(b.device()); }

// x, or a copy if it starts where only the copies and the element-wise ops can read it.
inline Tensor aligned(Builder& b, Tensor x) {
    return is_aligned(b.device(), x) ? x : ggml_cont(b.ctx(), x);
}

// x, or a copy, that any op can read.
inline Tensor dense(Builder& b, Tensor x) {
    return ggml_is_contiguous(x) ? aligned(b, x) : ggml_cont(b.ctx(), x);
}

inline Tensor reshape(Builder& b, Tensor x, Shape shape) {
    return ggml_reshape_4d(b.ctx(), dense(b, x), shape.n0, shape.n1, shape.n2, shape.n3);
}

// A view whose dimension i is x's dimension order[i], as in NumPy. ggml_permute takes the inverse.
inline Tensor axes(Builder& b, Tensor x, std::array<int, 4> order) {
    int to[4] = {};
    for (int i = 0; i < 4; ++i) to[order[i]] = i;
    return ggml_permute(b.ctx(), x, to[0], to[1], to[2], to[3]);
}

// [width, tokens] as [dim, heads, tokens], taking `dim` elements at `offset` in every `pitch`.
inline Tensor split_heads(Builder& b, Tensor x, int dim, int pitch, int offset = 0) {
    const int64_t stride = row_stride(x), n_tokens = x->ne[1];
    return view(b, x, {dim, x->ne[0] / pitch, n_tokens}, {1, pitch, stride, stride * n_tokens},
                offset);
}

// Makes a fresh view wait for `node`, whose write to the same memory the graph cannot see. Vulkan
// and Metal reorder whatever is not tied.
inline Tensor after(Tensor node, Tensor fresh_view) {
    fresh_view->src[1] = node;
    return fresh_view;
}

// Some of an activation's rows.
inline Tensor rows_of(Builder& b, Tensor x, int64_t first, int64_t count) {
    if (count == x->ne[1]) return x;
    return ggml_view_2d(b.ctx(), x, x->ne[0], count, x->nb[1], first * x->nb[1]);
}

// Puts results with any strides one after the other, in a tensor that all layers share.
class JoinedRows {
public:
    // Nothing is overwritten before `ready`, which must follow the last use of this name.
    JoinedRows(Builder& b, const char* name, Shape shape, Tensor ready)
        : b_(b), name_(name), shape_(shape), last_(ready) {}

    void append(Tensor rows) {
        const int64_t size = ggml_nelements(rows);
        if (size == shape_.n0 * shape_.n1) return void(whole_ = rows);
        all_ =
            b_.once(join(name_, ' ', shape_.n1), [&] { return b_.scratch(GGML_TYPE_F32, shape_); });
        Tensor place = ggml_view_1d(b_.ctx(), all_, size, filled_ * sizeof(float));
        last_ = b_.emit(ggml_cpy(b_.ctx(), rows, after(last_, place)));
        filled_ += size;
    }

    Tensor last_write() const { return last_; }

    // A lone part is returned as it came.
    Tensor result() const {
        if (whole_) return whole_;
        return after(last_, ggml_view_2d(b_.ctx(), all_, shape_.n0, shape_.n1, all_->nb[1], 0));
    }

private:
    Builder& b_;
    const char* name_;
    Shape shape_;
    Tensor last_, all_ = nullptr, whole_ = nullptr;
    int64_t filled_ = 0;
};

inline Tensor rms_norm(Builder& b, Tensor x, const Norm& norm) {
    return ggml_mul(b.ctx(), ggml_rms_norm(b.ctx(), x, norm.eps), norm.weight);
}

// The router and the experts share one norm of the residual stream.
inline Tensor shared_norm(Builder& b, Tensor x, const Norm& norm) {
    return b.once(join("norm of ", x), [&] { return b.emit(rms_norm(b, x, norm)); });
}

// a^T b, summed in float32 even where the back end would take half.
inline Tensor product(Builder& b, Tensor left, Tensor right) {
    Tensor result = ggml_mul_mat(b.ctx(), left, right);
    ggml_prec_set_acc(result, GGML_PREC_F32);
    return result;
}

// weights x. Without its scale a product may be too large for halves.
inline Tensor project(Builder& b, Tensor weights, Tensor x) {
    if (!scales_of(weights)) return ggml_mul_mat(b.ctx(), weights, x);
    return ggml_scale(b.ctx(), product(b, weights, x), scale_of(weights));
}

}  // namespace qn::portable
