#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"

namespace qn::portable {
namespace {

bool follows(Tensor next, Tensor previous) {
    return next->type == previous->type && next->buffer == previous->buffer && !scales_of(next) &&
           !scales_of(previous) && next->data == row<char>(previous, previous->ne[1]);
}

// `first` and the matrices that lie right behind it, as one of `n_rows`.
Tensor extend(Builder& b, Tensor first, int64_t n_rows) {
    Tensor merged = ggml_new_tensor_2d(b.ctx(), first->type, first->ne[0], n_rows);
    merged->buffer = first->buffer;
    merged->data = first->data;
    merged->extra = first->extra;
    return merged;
}

}  // namespace

// A lone token's products are bound by their launches, so neighbours of one type become one
// product. With more tokens its slices would have strides, and cost copies later.
std::vector<Tensor> PortableTier::norm_project(Builder& b, const NormProject& op) {
    Tensor h = shared_norm(b, op.x, op.norm);
    const std::vector<Tensor>& w = op.weights;
    std::vector<Tensor> results;
    for (size_t first = 0, last; first < w.size(); first = last) {
        int64_t n_rows = w[first]->ne[1];
        for (last = first + 1; h->ne[1] == 1 && last < w.size(); ++last) {
            const size_t bytes = (n_rows + w[last]->ne[1]) * w[first]->nb[1];
            if (!follows(w[last], w[last - 1]) || bytes > kMaxMergedBytes) break;
            n_rows += w[last]->ne[1];
        }
        if (last == first + 1) {
            results.push_back(b.emit(project(b, w[first], h)));
            continue;
        }
        Tensor all = ggml_mul_mat(b.ctx(), extend(b, w[first], n_rows), h);
        for (int64_t at = 0; at < n_rows; at += results.back()->ne[0]) {
            results.push_back(b.slice(all, at, w[results.size()]->ne[1]));
        }
    }
    return results;
}

Tensor PortableTier::project_add(Builder& b, const ProjectAdd& op) {
    Tensor y = project(b, op.weights, op.x);
    return b.emit(op.residual ? ggml_add(b.ctx(), y, op.residual) : y);
}

Tensor PortableTier::swiglu(Builder& b, const Swiglu& op) {
    Tensor y = ggml_swiglu_split(b.ctx(), op.gate, op.up);
    if (op.scale) y = ggml_mul(b.ctx(), y, ggml_sigmoid(b.ctx(), op.scale));
    return b.emit(y);
}

}  // namespace qn::portable
