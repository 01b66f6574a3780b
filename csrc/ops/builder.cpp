#include "ops/builder.h"

#include <algorithm>

#include "base/buffer.h"
#include "base/support.h"
#include "model/weights.h"

namespace qn {
namespace {

bool is_view(ggml_op op) {
    return op == GGML_OP_VIEW || op == GGML_OP_RESHAPE || op == GGML_OP_PERMUTE ||
           op == GGML_OP_TRANSPOSE;
}

void run_on_cpu(ggml_tensor* out, int thread, int n_threads, void* user) {
    const auto& node = *static_cast<const Builder::Node*>(user);
    node.kernel({out, node.workspace, thread, n_threads, nullptr});
}

}  // namespace

Builder::Builder(const Step& step, int n_threads, size_t max_nodes)
    : step_(step),
      n_threads_(n_threads),
      ctx_(make_context(2 * max_nodes, max_nodes)),
      graph_(ggml_new_graph_custom(ctx(), max_nodes, /*grads=*/false)) {}

Tensor Builder::emit(Tensor t) {
    ggml_build_forward_expand(graph_, t);
    for (int i = int(nodes_.size()); i < ggml_graph_n_nodes(graph_); ++i) {
        Tensor node = ggml_graph_node(graph_, i);
        const auto upload = uploads_.find(node);
        const Kind kind = is_view(node->op) ? Kind::view : Kind::stock;
        nodes_.push_back(upload != uploads_.end() ? upload->second
                                                  : Node{node, kind, int(phases_.size()) - 1});
        const auto viewed = homes_.find(node->view_src);
        homes_[node] = viewed != homes_.end() ? viewed->second : &device();
    }
    return t;
}

Tensor Builder::custom(Kind kind, ggml_type type, Shape shape, const std::vector<Tensor>& sources) {
    std::vector<Tensor> arguments;
    for (Tensor source : sources) {
        if (source) arguments.push_back(emit(source));
    }
    Node& node = nodes_.emplace_back(Node{nullptr, kind, int(phases_.size()) - 1});
    node.tensor =
        ggml_custom_4d(ctx(), type, shape.n0, shape.n1, shape.n2, shape.n3, arguments.data(),
                       int(arguments.size()), run_on_cpu, GGML_N_TASKS_MAX, &node);
    ggml_build_forward_expand(graph_, node.tensor);
    homes_[node.tensor] = &device();
    return node.tensor;
}

Tensor Builder::kernel(ggml_type type, Shape shape, const std::vector<Tensor>& sources,
                       Kernel kernel, size_t workspace_bytes, Describe describe) {
    Tensor out = custom(Kind::kernel, type, shape, sources);
    nodes_.back().kernel = std::move(kernel);
    nodes_.back().describe = std::move(describe);
    size_t& largest = needs_[&device()].workspace_bytes;
    largest = std::max(largest, workspace_bytes);
    return out;
}

Tensor Builder::kernel_in_place(Tensor x, std::vector<Tensor> sources, Kernel kernel) {
    sources.push_back(x);
    Tensor out = this->kernel(x->type, {x->ne[0], x->ne[1]}, sources, std::move(kernel));
    out->view_src = x;
    return out;
}

// To ggml's scheduler this is a plain copy whose source it has to fetch.
Tensor Builder::transfer(Tensor x) {
    Tensor copy = emit(ggml_cont(ctx(), x));
    nodes_.back().kind = Kind::transfer;
    return copy;
}

Tensor Builder::transfer_add(Tensor x, Tensor addend) {
    return custom(Kind::transfer, x->type, {x->ne[0], x->ne[1]}, {x, addend});
}

Tensor Builder::upload(Tensor weights, const CachedExperts* cached, Tensor room) {
    Tensor copy = ggml_new_tensor(ctx(), weights->type, GGML_MAX_DIMS, weights->ne);
    copy->op = GGML_OP_VIEW;
    copy->src[0] = copy->view_src = room;
    uploads_[copy] = {copy, Kind::upload, int(phases_.size()) - 1, {}, nullptr, weights, cached};
    return set_scales(copy, scales_of(weights));
}

Tensor Builder::slice(Tensor x, int64_t first, int64_t width) {
    const size_t stride = x->ne[1] == 1 ? width * x->nb[0] : x->nb[1];
    return emit(ggml_view_2d(ctx(), x, width, x->ne[1], stride, first * x->nb[0]));
}

void Builder::phase(std::string name) { begin({std::move(name), phases_.back().tier, &device()}); }

Tensor Builder::once(const std::string& key, const std::function<Tensor()>& make) {
    Tensor& made = once_[{key, &device()}];
    if (!made) made = make();
    return made;
}

Tensor Builder::input(ggml_type type, Shape shape, decltype(Input::fill) fill) {
    Tensor leaf = ggml_new_tensor_4d(ctx(), type, shape.n0, shape.n1, shape.n2, shape.n3);
    homes_[leaf] = &device();
    inputs_.push_back({leaf, &device(), std::move(fill)});
    return leaf;
}

Tensor Builder::constant(const std::string& key, Shape shape, std::function<float(int64_t)> value) {
    return once(key, [&] {
        const int64_t count = shape.n0 * shape.n1 * shape.n2 * shape.n3;
        return input(GGML_TYPE_F32, shape, [count, value](void* data) {
            for (int64_t i = 0; i < count; ++i) static_cast<float*>(data)[i] = value(i);
        });
    });
}

Tensor Builder::scratch(ggml_type type, Shape shape) {
    Tensor leaf = ggml_new_tensor_4d(ctx(), type, shape.n0, shape.n1, shape.n2, shape.n3);
    needs_[&device()].scratch.push_back(leaf);
    homes_[leaf] = &device();
    return leaf;
}

bool Builder::supports(Tensor node) const {
    return !is_avoided(node) && is_supported(device(), node);
}

}  // namespace qn
