// The experts. Tokens are grouped by expert, so that each expert's weights are read once, and the
// shared expert is one more, which every token visits.
#include <algorithm>
#include <cmath>
#include <memory>

#include "ops/cpu/products/choices.h"
#include "ops/cpu/products/rows.h"
#include "ops/cpu/products/weight_matrix.h"
#include "ops/cpu/products/workspace.h"
#include "ops/cpu/tier.h"

namespace qn::cpu {
namespace {

constexpr int kGroupTokens = kMaxTokens / 2;
constexpr int kFewRows = 32, kManyRows = 1024;
constexpr int kMostSums = 1 << 16;  // of a thread in the down product: they stay in the L2 cache

// Experts of one shape, and their tokens: the routed ones, or the shared one.
struct Bank {
    Bank(Isa isa, const Mlp& mlp, int n_tokens, int used, Input& input, Workspace& workspace)
        : n_experts(int(mlp.gate->ne[2])),
          n_used(used),
          n_visits(n_tokens * used),
          width(int(mlp.gate->ne[1])),
          hidden(width, n_visits),
          gate(isa, mlp.gate, n_experts == 1 ? n_tokens : 0, input, workspace.prepared),
          up(isa, mlp.up, n_experts == 1 ? n_tokens : 0, input, workspace.prepared),
          down(isa, mlp.down, n_visits / n_experts, hidden, workspace.prepared),
          choices(workspace.prepared.add<Choice>(n_visits)),
          counts(workspace.prepared.add<int>(n_experts)),
          visits(workspace.prepared.add<Visit>(n_visits)),
          groups(workspace.prepared.add<Group>(n_experts + n_visits / kGroupTokens)),
          n_groups(workspace.prepared.add<int>(1)),
          unencoded(workspace.shared.add<float>(workspace.is_repeated() ? n_visits * width : 0)) {}

    int n_experts, n_used, n_visits, width;
    Input hidden;  // a token for each visit
    WeightMatrix gate, up, down;
    Region<Choice> choices;
    Region<int> counts;
    Region<Visit> visits;
    Region<Group> groups;
    Region<int> n_groups;
    Region<float> unencoded;  // the hidden activations of few tokens, which every thread encodes
};

class ExpertsJob {
public:
    ExpertsJob(Isa isa, const Experts& op, int n_threads)
        : op_(op),
          rows_(row_kernels(isa)),
          n_embd_(int(op.x->ne[0])),
          n_tokens_(int(op.x->ne[1])),
          workspace_(n_tokens_, n_threads),
          input_(n_embd_, n_tokens_),
          // A task that encodes its results needs a whole span of them.
          up_rows_(workspace_.is_repeated() ? kFewRows : kSpan),
          most_up_rows_(workspace_.is_repeated() ? kManyRows : kSpan),
          most_down_rows_(std::clamp(kMostSums / n_tokens_, kFewRows, kManyRows)),
          normed_(workspace_.own.add<float>(n_embd_)),
          results_(workspace_.own.add<float>(
              std::max(2 * std::min(n_tokens_, kGroupTokens) * most_up_rows_,
                       n_tokens_ * most_down_rows_))) {
        // The shared expert's tasks are the longest, so they come first.
        if (op.shared) banks_.emplace_back(isa, *op.shared, n_tokens_, 1, input_, workspace_);
        banks_.emplace_back(isa, op.routed, n_tokens_, op.n_used, input_, workspace_);
    }

    const Workspace& workspace() const { return workspace_; }

    void prepare(const Call& call, RangeQueue& queue) const {
        const auto memory = workspace_.memory(call);
        workspace_.each_token(call, queue, n_tokens_, [&](int t) {
            float* normed = normed_.in(memory.own);
            rows_.rms_norm(row(op_.x, t), row(op_.norm.weight), op_.norm.eps, normed, n_embd_);
            input_.write(memory.prepared, t, normed);
            const Bank& routed = banks_.back();
            choose_experts(row(op_.routing.logits, t), routed.n_experts, routed.n_used,
                           routed.choices.in(memory.prepared) + t * routed.n_used);
            if (op_.shared) {
                const float weight = 1 / (1 + std::exp(-*row(op_.routing.shared_logit, t)));
                banks_.front().choices.in(memory.prepared)[t] = {0, weight};
            }
        });
    }

    void group(const Call& call) const {
        if (call.thread > 0 && !workspace_.is_repeated()) return;
        char* memory = workspace_.memory(call).prepared;
        for (const Bank& bank : banks_) {
            CachedExperts* const cached = &bank == &banks_.back() ? op_.cached : nullptr;
            for (int i = 0; cached && call.thread == 0 && i < bank.n_visits; ++i)
                ++cached->uses[bank.choices.in(memory)[i].expert];
            *bank.n_groups.in(memory) = group_visits(
                bank.choices.in(memory), n_tokens_, bank.n_used, bank.n_experts, kGroupTokens,
                cached ? cached->places.data() : nullptr, bank.counts.in(memory),
                bank.visits.in(memory), bank.groups.in(memory));
        }
    }

    // A task is some rows of one expert's gate and up matrices, for one group.
    void up(const Call& call, RangeQueue& queue) const {
        const auto memory = workspace_.memory(call);
        int n_tasks = 0;
        for (const Bank& bank : banks_) n_tasks += n_up_tasks(bank, memory.prepared);
        const auto run = [&](RangeQueue::Claim claim) {
            const UpTask task = find_up_task(claim.first, memory.prepared);
            const int n_rows = std::min(claim.count * up_rows_, task.bank->width - task.row);
            const int done = ceil_div(n_rows, up_rows_), next = claim.first + done;
            run_up_task(task, n_rows, memory,
                        claim.follows(done) ? find_up_task(next, memory.prepared).gate() : nullptr);
            return done;
        };
        queue.share(n_tasks, most_up_rows_ / up_rows_, call.thread, call.n_threads, run);
    }

    // A task is some rows of the result, for all tokens. It takes the experts in turn, so the sums
    // have a fixed order and no two threads add to the same one.
    void down(const Call& call, RangeQueue& queue) const {
        const auto memory = workspace_.memory(call);
        if (workspace_.is_repeated()) encode_hidden(memory);
        const auto run = [&](RangeQueue::Claim claim) {
            const int first = claim.first * kFewRows;
            const int n_rows = std::min(claim.count * kFewRows, n_embd_ - first);
            // Rows of the result lie a power of two apart, and would crowd a few cache sets.
            float* sums = results_.in(memory.own);
            std::fill_n(sums, n_tokens_ * n_rows, 0.0f);
            const Bank &front = banks_.front(), &routed = banks_.back();
            if (op_.shared) {
                add_down(front, first, n_rows, memory.prepared, sums,
                         first_down(routed, first, memory.prepared));
            }
            add_down(routed, first, n_rows, memory.prepared, sums,
                     claim.goes_on ? first_down(front, first + n_rows, memory.prepared) : nullptr);
            for (int t = 0; t < n_tokens_; ++t, sums += n_rows) {
                float* const y = row(call.out, t) + first;
                op_.residual ? std::transform(sums, sums + n_rows, row(op_.residual, t) + first, y,
                                              std::plus<>())
                             : std::copy_n(sums, n_rows, y);
            }
            return claim.count;
        };
        queue.share(ceil_div(n_embd_, kFewRows), most_down_rows_ / kFewRows, call.thread,
                    call.n_threads, run);
    }

private:
    struct UpTask {
        const Bank* bank;
        Group group;
        int row;

        const char* gate() const { return bank->gate.rows(row, group.expert); }
        const char* up() const { return bank->up.rows(row, group.expert); }
    };

    int n_up_tasks(const Bank& bank, char* prepared) const {
        return *bank.n_groups.in(prepared) * ceil_div(bank.width, up_rows_);
    }

    UpTask find_up_task(int index, char* prepared) const {
        const Bank* bank = banks_.data();
        for (; index >= n_up_tasks(*bank, prepared); ++bank) index -= n_up_tasks(*bank, prepared);
        const int per_group = ceil_div(bank->width, up_rows_);
        return {bank, bank->groups.in(prepared)[index / per_group], index % per_group * up_rows_};
    }

    void run_up_task(const UpTask& task, int n_rows, const Workspace::Memory& memory,
                     const char* next) const {
        const Bank& bank = *task.bank;
        const Visit* visits = bank.visits.in(memory.prepared) + task.group.first;
        const int count = task.group.count;
        const auto multiply = [&](const WeightMatrix& matrix, const char* rows, float* y,
                                  const char* then) {
            Token tokens[kGroupTokens];
            for (int i = 0; i < count; ++i) {
                tokens[i] = {matrix.input().token(memory.prepared, visits[i].token), nullptr,
                             matrix.scale(task.group.expert), y + i * n_rows};
            }
            matrix.multiply(rows, n_rows, tokens, count, then);
        };
        float *gate = results_.in(memory.own), *up = gate + count * n_rows;
        multiply(bank.gate, task.gate(), gate, task.up());
        multiply(bank.up, task.up(), up, next);

        for (int visit = task.group.first; visit < task.group.first + count; ++visit) {
            if (workspace_.is_repeated()) {
                float* hidden = bank.unencoded.in(memory.shared) + visit * bank.width + task.row;
                rows_.swiglu(gate, up, 1, hidden, n_rows);
            } else {
                rows_.swiglu(gate, up, 1, gate, n_rows);
                bank.down.input().write(memory.prepared, visit, gate, task.row, n_rows);
            }
            gate += n_rows;
            up += n_rows;
        }
    }

    void encode_hidden(const Workspace::Memory& memory) const {
        for (const Bank& bank : banks_) {
            const float* hidden = bank.unencoded.in(memory.shared);
            const int n_groups = *bank.n_groups.in(memory.prepared);
            const Group last = n_groups ? bank.groups.in(memory.prepared)[n_groups - 1] : Group{};
            for (int visit = 0; visit < last.first + last.count; ++visit) {
                bank.hidden.write(memory.prepared, visit, hidden + visit * bank.width);
            }
        }
    }

    static const char* first_down(const Bank& bank, int row, char* prepared) {
        if (*bank.n_groups.in(prepared) == 0) return nullptr;
        return bank.down.rows(row, bank.groups.in(prepared)->expert);
    }

    static void add_down(const Bank& bank, int first, int n_rows, char* prepared, float* sums,
                         const char* next) {
        const Group* groups = bank.groups.in(prepared);
        const Group* end = groups + *bank.n_groups.in(prepared);
        for (const Group* group = groups; group < end; ++group) {
            Token tokens[kGroupTokens];
            for (int i = 0; i < group->count; ++i) {
                const Visit visit = bank.visits.in(prepared)[group->first + i];
                float* y = sums + visit.token * n_rows;
                tokens[i] = {bank.down.input().token(prepared, group->first + i), y,
                             visit.weight * bank.down.scale(group->expert), y};
            }
            bank.down.multiply(bank.down.rows(first, group->expert), n_rows, tokens, group->count,
                               group + 1 < end ? bank.down.rows(first, group[1].expert) : next);
        }
    }

    const Experts op_;
    const RowKernels& rows_;
    const int n_embd_, n_tokens_;
    Workspace workspace_;
    Input input_;
    const int up_rows_, most_up_rows_, most_down_rows_;  // of a task, and of a claim
    const Region<float> normed_, results_;
    std::vector<Bank> banks_;
};

bool is_supported(const Mlp& mlp) {
    return WeightMatrix::supports(mlp.gate) && WeightMatrix::supports(mlp.up) &&
           WeightMatrix::supports(mlp.down);
}

}  // namespace

Tensor CpuTier::experts(Builder& b, const Experts& op) {
    if (!is_supported(op.routed) || (op.shared && !is_supported(*op.shared))) return nullptr;
    for (const Mlp& mlp : {op.routed, op.shared.value_or(op.routed)}) {
        note_missing_kernels(b, isa_, {mlp.gate, mlp.up, mlp.down});
    }
    const auto job = std::make_shared<const ExpertsJob>(isa_, op, b.n_threads());
    const Workspace& workspace = job->workspace();

    std::vector<Tensor> sources = {op.x, op.routing.logits,
                                   op.shared ? op.routing.shared_logit : nullptr};
    const auto then = [&](Kernel kernel) {
        sources = {workspace_node(b, workspace, sources, std::move(kernel))};
    };
    if (!workspace.is_repeated()) {
        then([job, this](const Call& call) { job->prepare(call, ranges_); });
        then([job](const Call& call) { job->group(call); });
    }
    then([job, this](const Call& call) {
        if (job->workspace().is_repeated()) {
            job->prepare(call, ranges_);
            job->group(call);
        }
        job->up(call, ranges_);
    });

    b.phase("experts_down");
    sources.push_back(op.residual);
    const auto down = [job, this](const Call& call) { job->down(call, ranges_); };
    return b.kernel(GGML_TYPE_F32, {op.x->ne[0], op.x->ne[1]}, sources, down, workspace.bytes());
}

}  // namespace qn::cpu
