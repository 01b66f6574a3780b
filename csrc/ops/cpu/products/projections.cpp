// The ops that multiply every token by the same matrices, and the SwiGLU between two of them.
#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>

#include "ops/cpu/products/rows.h"
#include "ops/cpu/products/weight_matrix.h"
#include "ops/cpu/products/workspace.h"
#include "ops/cpu/tier.h"

namespace qn::cpu {
namespace {

// y = residual + [W[0]; W[1]; ...; last_row] rmsnorm(x), where only x and W[0] are required.
struct Projection {
    Tensor x;
    std::optional<Norm> norm;
    std::vector<Tensor> weights;
    Tensor last_row = nullptr;  // float32; one row is cheaper to multiply while preparing
    Tensor residual = nullptr;
    bool exact = false;  // see WeightMatrix::is_exact
};

// A task is a few rows of one matrix for a tile of tokens. Consecutive tasks share their tokens.
class ProjectionJob {
public:
    ProjectionJob(Isa isa, const Projection& op, int n_threads)
        : op_(op),
          rows_(row_kernels(isa)),
          width_(int(op.x->ne[0])),
          n_tokens_(int(op.x->ne[1])),
          tile_tokens_(ceil_div(n_tokens_, ceil_div(n_tokens_, kMaxTokens))),
          workspace_(n_tokens_, n_threads),
          input_(width_, n_tokens_),
          normed_(workspace_.own.add<float>(width_)),
          last_results_(workspace_.prepared.add<float>(n_tokens_)) {
        for (Tensor weights : op.weights) {
            const WeightMatrix matrix(isa, weights, op.exact ? 0 : tile_tokens_, input_,
                                      workspace_.prepared);
            parts_.push_back({matrix, n_out_, tile_tasks_});
            n_out_ += matrix.n_rows();
            tile_tasks_ += ceil_div(matrix.n_rows(), kTaskRows);
        }
    }

    const Workspace& workspace() const { return workspace_; }
    Shape shape() const { return {n_out_ + (op_.last_row ? 1 : 0), n_tokens_}; }

    void prepare(const Call& call, RangeQueue& queue) const {
        const auto memory = workspace_.memory(call);
        workspace_.each_token(call, queue, n_tokens_, [&](int t) {
            const float* x = row(op_.x, t);
            if (op_.norm) {
                rows_.rms_norm(x, row(op_.norm->weight), op_.norm->eps, normed_.in(memory.own),
                               width_);
                x = normed_.in(memory.own);
            }
            input_.write(memory.prepared, t, x);
            if (op_.last_row && (call.thread == 0 || !workspace_.is_repeated())) {
                last_results_.in(memory.prepared)[t] = rows_.dot(x, row(op_.last_row), width_);
            }
        });
    }

    void multiply(const Call& call, RangeQueue& queue) const {
        char* prepared = workspace_.memory(call).prepared;
        if (op_.last_row && call.thread == 0) {
            for (int t = 0; t < n_tokens_; ++t)
                row(call.out, t)[n_out_] = last_results_.in(prepared)[t];
        }
        const int n_tasks = ceil_div(n_tokens_, tile_tokens_) * tile_tasks_;
        const int most = workspace_.is_repeated() ? kMostTasks : 1;
        queue.share(n_tasks, most, call.thread, call.n_threads, [&](RangeQueue::Claim claim) {
            const Task task = find_task(claim.first);
            const WeightMatrix& matrix = task.part->matrix;
            const int n_rows = std::min(claim.count * kTaskRows, matrix.n_rows() - task.row);
            const int done = ceil_div(n_rows, kTaskRows);
            const int n_tokens = std::min(tile_tokens_, n_tokens_ - task.token);
            const int column = task.part->first_out + task.row;
            Token tokens[kMaxTokens];
            for (int i = 0, t = task.token; i < n_tokens; ++i, ++t) {
                tokens[i] = {matrix.input().token(prepared, t),
                             op_.residual ? row(op_.residual, t) + column : nullptr, matrix.scale(),
                             row(call.out, t) + column};
            }
            matrix.multiply(
                task.weights(), n_rows, tokens, n_tokens,
                claim.follows(done) ? find_task(claim.first + done).weights() : nullptr);
            return done;
        });
    }

private:
    static constexpr int kTaskRows = 32, kMostTasks = 128;

    struct Part {
        WeightMatrix matrix;
        int first_out, first_task;
    };

    struct Task {
        const Part* part;
        int row, token;

        const char* weights() const { return part->matrix.rows(row); }
    };

    Task find_task(int index) const {
        const int in_tile = index % tile_tasks_;
        const Part* part = &parts_.back();
        while (part->first_task > in_tile) --part;
        return {part, (in_tile - part->first_task) * kTaskRows, index / tile_tasks_ * tile_tokens_};
    }

    const Projection op_;
    const RowKernels& rows_;
    const int width_, n_tokens_, tile_tokens_;
    Workspace workspace_;
    Input input_;
    const Region<float> normed_, last_results_;
    std::vector<Part> parts_;
    int n_out_ = 0, tile_tasks_ = 0;
};

Tensor project(Builder& b, Isa isa, RangeQueue& queue, const Projection& op) {
    if (!std::all_of(op.weights.begin(), op.weights.end(), WeightMatrix::supports)) return nullptr;
    note_missing_kernels(b, isa, op.weights);
    const auto job = std::make_shared<const ProjectionJob>(isa, op, b.n_threads());
    const Workspace& workspace = job->workspace();
    Tensor prepared = nullptr;
    if (!workspace.is_repeated()) {
        prepared = workspace_node(b, workspace, {op.x},
                                  [job, &queue](const Call& call) { job->prepare(call, queue); });
    }
    const auto multiply = [job, &queue](const Call& call) {
        if (job->workspace().is_repeated()) job->prepare(call, queue);
        job->multiply(call, queue);
    };
    return b.kernel(GGML_TYPE_F32, job->shape(), {prepared ? prepared : op.x, op.residual},
                    multiply, workspace.bytes());
}

}  // namespace

std::vector<Tensor> CpuTier::norm_project(Builder& b, const NormProject& op) {
    Tensor all = project(b, isa_, ranges_, {op.x, op.norm, op.weights});
    if (!all) return {};
    if (op.weights.size() == 1) return {all};
    std::vector<Tensor> results;
    int64_t first = 0;
    for (Tensor weights : op.weights) {
        results.push_back(b.slice(all, first, weights->ne[1]));
        first += weights->ne[1];
    }
    return results;
}

Tensor CpuTier::project_add(Builder& b, const ProjectAdd& op) {
    return project(b, isa_, ranges_, {op.x, std::nullopt, {op.weights}, nullptr, op.residual});
}

Routing CpuTier::route(Builder& b, const Route& op) {
    if (!WeightMatrix::supports(op.router) || !WeightMatrix::is_exact(isa_, op.router)) return {};
    const bool is_narrow = op.narrow_router && WeightMatrix::is_exact(isa_, op.narrow_router);
    Tensor router = is_narrow ? op.narrow_router : op.router;
    Tensor all =
        project(b, isa_, ranges_, {op.x, op.norm, {router}, op.shared_gate, nullptr, true});
    const int64_t n_experts = op.router->ne[1];
    return {b.slice(all, 0, n_experts), b.slice(all, n_experts, 1)};
}

Tensor CpuTier::swiglu(Builder& b, const Swiglu& op) {
    const int width = int(op.gate->ne[0]), n_tokens = int(op.gate->ne[1]);
    const auto kernel = [this, op, width, n_tokens, &rows = row_kernels(isa_)](const Call& call) {
        constexpr int kPiece = 1024;
        const int row_pieces = ceil_div(width, kPiece), n_pieces = row_pieces * n_tokens;
        const auto run = [&](RangeQueue::Claim claim) {
            const int t = claim.first / row_pieces, first = claim.first % row_pieces * kPiece;
            rows.swiglu(row(op.gate, t) + first, row(op.up, t) + first,
                        op.scale ? 1 / (1 + std::exp(-*row(op.scale, t))) : 1,
                        row(call.out, t) + first, std::min(kPiece, width - first));
            return 1;
        };
        ranges_.share(n_pieces, n_pieces, call.thread, call.n_threads, run);
    };
    return b.kernel(GGML_TYPE_F32, {width, n_tokens}, {op.gate, op.up, op.scale}, kernel);
}

}  // namespace qn::cpu
