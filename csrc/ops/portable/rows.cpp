// The ops that move whole rows.
#include "ops/portable/nodes.h"
#include "ops/portable/tier.h"

namespace qn::portable {

Tensor PortableTier::take_rows(Builder& b, const TakeRows& op) {
    return b.emit(ggml_get_rows(b.ctx(), dense(b, op.x), op.indices));
}

Tensor PortableTier::pair_rows(Builder& b, const PairRows& op) {
    ggml_context* ctx = b.ctx();
    const int64_t width = op.embedded->ne[0], n_rows = op.embedded->ne[1];
    Tensor h = op.carried;
    if (op.x) {
        JoinedRows sources(b, "hidden states", {width, h->ne[1] + n_rows}, op.x);
        sources.append(h);
        sources.append(rms_norm(b, op.x, op.output_norm));
        h = ggml_get_rows(ctx, sources.result(), op.sources);
    }
    Tensor pairs = b.scratch(GGML_TYPE_F32, {2 * width, n_rows});
    const auto columns = [&](int64_t first, int64_t count) {
        return ggml_view_2d(ctx, pairs, count, n_rows, pairs->nb[1], first * sizeof(float));
    };
    Tensor left =
        b.emit(ggml_cpy(ctx, rms_norm(b, op.embedded, op.embedding_norm), columns(0, width)));
    Tensor right =
        b.emit(ggml_cpy(ctx, rms_norm(b, h, op.hidden_norm), after(left, columns(width, width))));
    return b.emit(after(right, columns(0, 2 * width)));
}

}  // namespace qn::portable
