#include "runtime/notes.h"

#include <cmath>

namespace qn {
namespace {

double bytes_of(const ggml_tensor* t) {
    return t ? double(ggml_row_size(t->type, ggml_nelements(t))) : 0;
}

}  // namespace

struct Notes::Counter {
    Notes& notes;
    const char* phase;

    void add(double bytes, double flops) const {
        notes.work[phase].bytes += bytes;
        notes.work[phase].flops += flops;
    }

    // Of several experts' matrices it counts as many as even routing would read.
    void add_product(Tensor weights, int64_t n_rows) const {
        const double share_read = 1 - std::pow(1 - 1 / double(weights->ne[2]), double(n_rows));
        add(bytes_of(weights) * share_read, 2.0 * double(weights->ne[0] * weights->ne[1] * n_rows));
    }

    void add_mlp(const Mlp& mlp, int64_t n_rows) const {
        for (Tensor weights : {mlp.gate, mlp.up}) add_product(weights, n_rows);
        Counter{notes, "experts_down"}.add_product(mlp.down, n_rows);
    }

    void operator()(const NormProject* op) const {
        for (Tensor weights : op->weights) add_product(weights, op->x->ne[1]);
    }
    void operator()(const GatedProject* op) const {
        for (Tensor weights : {op->gate, op->up}) add_product(weights, op->x->ne[1]);
    }
    void operator()(const ProjectAdd* op) const { add_product(op->weights, op->x->ne[1]); }
    void operator()(const Route* op) const {
        Tensor router = op->narrow_router ? op->narrow_router : op->router;
        for (Tensor weights : {router, op->shared_gate}) add_product(weights, op->x->ne[1]);
    }
    void operator()(const Experts* op) const {
        // Which experts a cache holds is not known yet.
        if (!op->cached && op->routed.up->ne[2] == op->routing.logits->ne[0])
            add_mlp(op->routed, op->x->ne[1] * op->n_used);
        if (op->shared) add_mlp(*op->shared, op->x->ne[1]);
    }
    void operator()(const Swiglu* op) const { add(3 * bytes_of(op->gate), 0); }

    // Decay, S^T k, the update and S^T q take 7 operations for each element of the state.
    void operator()(const DeltaRule* op) const {
        add(2 * (bytes_of(op->state) + bytes_of(op->q) + bytes_of(op->v)),
            7.0 * op->heads.key_dim * double(ggml_nelements(op->v)));
    }
    void operator()(const DeltaNet* op) const {
        const double states =
            double(notes.n_spans_ * op->state.layout.state_size() * sizeof(float));
        add(2 * (states + bytes_of(op->z)) + bytes_of(op->qkv) + bytes_of(op->weights.conv),
            7.0 * op->weights.heads.key_dim * double(ggml_nelements(op->z)));
    }

    void operator()(const QkNormRope* op) const {
        add(bytes_of(op->q_gate) + 3 * bytes_of(op->k), 0);
    }
    // Its work depends on the positions, so it is counted for one row of the cache.
    void add_attention(const AttentionHeads& heads, const KvCache& cache) const {
        add(double(cache.k.row_bytes + cache.v.row_bytes), 4.0 * heads.n_query * heads.dim);
    }
    void operator()(const Attention* op) const { add_attention(op->heads, op->cache); }
    void operator()(const RopeAttention* op) const { add_attention(op->weights.heads, op->cache); }

    void operator()(Tensor copied) const { add(bytes_of(copied), 0); }
    void operator()(const void*) const {}  // the others take too little to count
};

void Notes::note(const char* phase, AnyOp op) { std::visit(Counter{*this, phase}, op); }

void Notes::trace(const std::string& name, Tensor result) {
    if (is_tracing_) traced[name] = keep(result);
}

}  // namespace qn
