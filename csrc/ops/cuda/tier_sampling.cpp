// Lowers the op that summarises logits for samplers.
#include <algorithm>

#include "ops/cuda/sampling/selection.h"
#include "ops/cuda/tier.h"

namespace qn::cuda {

Tensor CudaTier::candidates(Builder& b, const Candidates& op) {
    const SummaryLayout layout{int(op.logits->ne[1]), op.count};
    const auto fill = [=](void* data) {
        std::copy_n(op.requests->begin(), layout.n_rows, static_cast<DrawRequest*>(data));
    };
    Tensor requests = b.input(GGML_TYPE_I32, {sizeof(DrawRequest) / 4, layout.n_rows}, fill);
    const auto describe = [=](char* y) {
        return Selection{rows_of(op.logits), int(op.logits->ne[0]), row<DrawRequest>(requests),
                         layout, y};
    };
    const auto run = [=](const Call& c) {
        launch_selection(describe(row<char>(c.out)), c.workspace, c.stream);
    };
    return b.kernel(GGML_TYPE_I32, {int64_t(layout.size() / sizeof(int32_t))},
                    {op.logits, requests}, run, selection_workspace(describe(nullptr)));
}

}  // namespace qn::cuda
