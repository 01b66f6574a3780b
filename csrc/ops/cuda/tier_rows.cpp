// Lowers the ops that move whole rows.
#include "ops/cuda/rows/rows.h"
#include "ops/cuda/tier.h"

namespace qn::cuda {

Tensor CudaTier::take_rows(Builder& b, const TakeRows& op) {
    const int width = int(op.x->ne[0]), count = int(op.indices->ne[0]);
    return b.kernel(GGML_TYPE_F32, {width, count}, {op.x, op.indices}, [=](const Call& call) {
        cuda::take_rows(rows_of(op.x), row<int32_t>(op.indices), width, count, row(call.out),
                        call.stream);
    });
}

Tensor CudaTier::pair_rows(Builder& b, const PairRows& op) {
    const int width = int(op.embedded->ne[0]), n_rows = int(op.embedded->ne[1]);
    const auto run = [=](const Call& call) {
        cuda::pair_rows(
            {width, n_rows, int(op.carried->ne[1]), rows_of(op.embedded),
             op.x ? rows_of(op.x) : Rows{}, rows_of(op.carried), row<int32_t>(op.sources),
             row(op.output_norm.weight), row(op.embedding_norm.weight), row(op.hidden_norm.weight),
             op.hidden_norm.eps, row(call.out)},
            call.stream);
    };
    return b.kernel(GGML_TYPE_F32, {2 * width, n_rows}, {op.embedded, op.x, op.carried, op.sources},
                    run);
}

}  // namespace qn::cuda
