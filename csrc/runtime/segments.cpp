#include "runtime/segments.h"

#include <algorithm>
#include <unordered_map>

#include "base/buffer.h"

namespace qn {
namespace {

using Kind = Builder::Kind;
using LastUses = std::unordered_map<Tensor, size_t>;

// Back ends fuse nodes by the counts of their uses, which only a graph built through its sources
// has. So the segment's nodes are copied, with leaves standing in for whatever lies before it.
void build_graph(Segment& segment, const Builder& builder, const LastUses& last_uses) {
    const size_t room = (segment.end - segment.first + 1) * (GGML_MAX_SRC + 2);
    segment.ctx = make_context(room, room);
    segment.graph = ggml_new_graph_custom(segment.ctx.get(), room, /*grads=*/false);

    std::unordered_map<Tensor, Tensor> copies;
    const auto stand_in = [&](Tensor original) -> Tensor {
        if (!original) return nullptr;
        Tensor& copy = copies[original];
        if (copy) return copy;
        copy = ggml_new_tensor_1d(segment.ctx.get(), GGML_TYPE_F32, 1);
        *copy = *original;
        copy->op = GGML_OP_NONE;
        copy->view_src = nullptr;
        std::fill(std::begin(copy->src), std::end(copy->src), nullptr);
        return copy;
    };
    for (size_t i = segment.first; i < segment.end; ++i) {
        Tensor original = builder.nodes()[i].tensor, copy = stand_in(original);
        copy->op = original->op;
        copy->view_src = stand_in(original->view_src);
        std::transform(std::begin(original->src), std::end(original->src), copy->src, stand_in);
        // A fusion must not skip a result that a later segment reads.
        const auto use = last_uses.find(original);
        if (use != last_uses.end() && use->second >= segment.end) ggml_set_output(copy);
        ggml_build_forward_expand(segment.graph, copy);
    }
    // CUDA's fusion of a router looks at the node after its pattern, even if there is none.
    Tensor last = builder.nodes()[segment.end - 1].tensor;
    copies.erase(last);
    Tensor nothing = ggml_transpose(segment.ctx.get(), stand_in(last));
    nothing->buffer = last->buffer;
    ggml_build_forward_expand(segment.graph, nothing);
}

}  // namespace

std::vector<Segment> cut_into_segments(const Builder& builder, bool by_phase) {
    std::vector<Segment> segments;
    std::vector<bool> for_ggml;
    LastUses last_uses;
    int phase = -1;
    bool has_sent = false;
    for (size_t i = 0; i < builder.nodes().size(); ++i) {
        const Builder::Node& node = builder.nodes()[i];
        for (Tensor source : node.tensor->src) last_uses[source] = i;
        last_uses[node.tensor->view_src] = i;
        if (node.kind == Kind::view) continue;

        const Device* device = builder.phase_of(node).device;
        const bool sends = node.kind == Kind::transfer && device->is_cpu();
        if (sends) device = &builder.device_of(node.tensor->src[0]);
        const bool ggml = device->is_cpu() || node.kind == Kind::stock;
        if (segments.empty() || segments.back().device != device || for_ggml.back() != ggml ||
            (has_sent && !sends) || (ggml && by_phase && node.phase != phase)) {
            segments.push_back({device, i, i});
            for_ggml.push_back(ggml);
        }
        segments.back().end = i + 1;
        phase = node.phase, has_sent = sends;
    }
    for (size_t i = 0; i < segments.size(); ++i) {
        if (for_ggml[i]) build_graph(segments[i], builder, last_uses);
    }
    return segments;
}

}  // namespace qn
