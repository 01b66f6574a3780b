// Links a program's stages: each finds its inputs among the mail of those before.
#include "ops/cuda/program/program.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ops/cuda/launch.h"
#include "ops/cuda/program/partition.h"

namespace qn::cuda {
namespace program {
namespace {

// A program cannot overlap with its neighbours as smaller kernels do, which takes some ops to
// repay.
constexpr size_t kFewestOps = 6;

class Linker {
public:
    Linker(const Mailroom& mailroom, uint64_t* stamps) : stamps_(stamps) {
        program_.mail = mailroom.mail(), program_.halves = mailroom.halves();
    }

    // After a failure the program is of no further use.
    bool add(const ProgramOp& op) {
        const int first = program_.n_stages;
        if (!std::visit([this](const auto& what) { return link(what); }, op.what)) return false;
        if (stamps_) program_.stages[first].stamp = stamps_++;
        return n_floats_ <= Mailroom::kFloats;
    }

    // Whether it may end here.
    bool is_whole() const { return !delta_net_ && !hidden_; }

    const Program& program() const { return program_; }

private:
    struct Span {
        const float* data;
        int size;

        bool meets(const Span& other) const {
            return data < other.data + other.size && other.data < data + size;
        }
    };

    struct Result {
        Span span;
        const float* mail;
        float** destination;  // in the stage that writes it
    };

    // A delta net whose projection has yet to come.
    struct OpenDeltaNet {
        Span y;
        const float* mail;
        float eps;
    };

    bool link(const Projection& p) {
        const int n_in = p.matrices[0].n_in, last = p.n_matrices - 1;
        const int width = p.offsets[last] + p.matrices[last].n_out;
        const auto x = delta_net_ ? Source{delta_net_->mail, true} : find({p.input.x.data, n_in});
        const auto residual = find({p.residual.data, width});
        if (!x || !residual || hidden_ || (p.residual.data && last > 0)) return false;
        if (!delta_net_ && !follows({p.input.x.data, n_in})) return false;
        const int first = program_.n_stages;
        float* const mail = reserve(width);
        const bool added = add_stages(partition(p), p.input, [&](Stage& stage) {
            stage.x = *x, stage.residual = *residual, stage.mail = mail, stage.y = p.y.data;
            if (delta_net_) stage.squares = delta_net_->mail + n_in, stage.eps = delta_net_->eps;
        });
        if (!added) return false;
        if (const auto net = std::exchange(delta_net_, {})) {
            if (p.input.norm || p.input.x.data != net->y.data || n_in != net->y.size) return false;
            program_.stages[first].normed = const_cast<float*>(net->y.data);
            overwrite(net->y);
            results_.push_back({net->y, nullptr, &program_.stages[first].normed});
        }
        overwrite({p.y.data, width});
        for (int i = 0; i <= last; ++i)
            note({p.y.data + p.offsets[i], p.matrices[i].n_out}, mail + p.offsets[i], first);
        return true;
    }

    bool link(DeltaArgs args) {
        const DeltaHeads& heads = args.heads;
        const int n_parts = heads.n_value * kHeadParts, width = heads.value_width();
        const auto to_mail = [&](Rows& rows, int size) {
            return rows.data = find_mail({rows.data, size});
        };
        const bool is_covered = args.is_net && args.net.n_taps == kMaxConvTaps &&
                                args.n_seqs * args.n_tokens == 1 && heads.key_dim == kDeltaDim &&
                                heads.value_dim == kDeltaDim &&
                                n_parts <= kFinishers * current_gpu().n_sms &&
                                args.k.data == args.q.data + heads.key_width() &&
                                args.v.data == args.k.data + heads.key_width();
        if (!is_covered || !is_whole() || n_delta_nets_ == kMaxDeltaNets ||
            program_.n_stages == kMaxStages || !to_mail(args.q, heads.channels()) ||
            !to_mail(args.v, width) || !to_mail(args.net.z, width) ||
            !to_mail(args.g, heads.n_value) || !to_mail(args.beta, heads.n_value))
            return false;
        Stage& stage = program_.stages[program_.n_stages++];
        stage.kind = Work::kDeltaNet, stage.delta_net = n_delta_nets_;
        stage.mail = reserve(2 * width);
        program_.delta_nets[n_delta_nets_++] = args;
        delta_net_ = {{args.y, width}, stage.mail, args.net.eps};
        return true;
    }

    bool link(const ExpertsUp& m) {
        const auto x = find({m.input.x.data, m.gate[0].n_in});
        if (!x || !is_whole()) return false;
        hidden_ = reserve(m.n_used * m.gate[0].n_out + m.gate[1].n_out);
        return add_experts(m, [&](Stage& stage) { stage.x = *x, stage.mail = hidden_; });
    }

    bool link(const ExpertsDown& m) {
        const Span y{m.y.data, m.down[0].n_out};
        const auto residual = find({m.residual.data, y.size});
        if (!residual || !hidden_) return false;
        const int first = program_.n_stages;
        const Source x{std::exchange(hidden_, nullptr), true};
        float* const mail = reserve(y.size);
        const bool added = add_experts(m, [&](Stage& stage) {
            stage.x = x, stage.norm = nullptr, stage.residual = *residual;
            stage.mail = mail, stage.y = m.y.data;
        });
        overwrite(y), note(y, mail, first);
        return added;
    }

    // Logits are awaited four at a time.
    template <class Phase, class Bind>
    bool add_experts(const Phase& m, Bind bind) {
        const float* const logits = find_mail({m.logits.data, round_up(m.n_experts, 4)});
        const float* const shared_logit =
            m.has_shared() ? find_mail({m.shared_logit.data, 1}) : logits;
        return logits && shared_logit && add_stages(partition(m), m.input, [&](Stage& stage) {
                   stage.logits = logits, stage.shared_logit = shared_logit;
                   stage.n_experts = m.n_experts, stage.n_used = m.n_used;
                   bind(stage);
               });
    }

    template <class Bind>
    bool add_stages(std::vector<Stage> stages, const ProductInput& input, Bind bind) {
        if (input.n_tokens != 1 || program_.n_stages + stages.size() > kMaxStages) return false;
        if (input.books) program_.books = input.books;
        for (Stage& stage : stages) {
            stage.norm = input.norm, stage.eps = input.eps;
            stage.from_top = n_products_++ % 2;
            bind(stage);
            n_pieces_ += count_pieces(stage);
            program_.stages[program_.n_stages++] = stage;
        }
        return !stages.empty() && n_pieces_ <= kMaxPieces;
    }

    float* reserve(int n_floats) {
        return program_.mail + std::exchange(n_floats_, n_floats_ + round_up(n_floats, 32));
    }

    // The stages from `first` on write this.
    void note(Span span, const float* mail, int first) {
        for (int i = first; i < program_.n_stages; ++i)
            results_.push_back({span, mail, &program_.stages[i].y});
    }

    // Nothing orders the stores of two stages, so of two results in one place only the later is
    // stored.
    void overwrite(Span span) {
        last_ = span;
        for (Result& result : results_) {
            if (result.span.meets(span)) *result.destination = nullptr;
        }
    }

    // Whether this is all of the last result, if there is one. Only waiting for that keeps a stage
    // from overwriting what those before it still read.
    bool follows(Span x) const {
        return results_.empty() || (x.data == last_.data && x.size == last_.size);
    }

    // Nothing, if it is neither all mail nor all from before the program.
    std::optional<Source> find(Span span) const {
        const auto found = std::find_if(results_.rbegin(), results_.rend(),
                                        [&](const Result& r) { return r.span.meets(span); });
        if (!span.data || found == results_.rend()) return Source{span.data, false};
        const auto offset = span.data - found->span.data;
        if (!found->mail || offset < 0 || offset + span.size > found->span.size) return {};
        return Source{found->mail + offset, true};
    }

    const float* find_mail(Span span) const {
        const auto source = find(span);
        return source && source->is_mail ? source->data : nullptr;
    }

    Program program_{};
    uint64_t* stamps_;
    std::vector<Result> results_;
    Span last_{};
    int n_floats_ = 0, n_pieces_ = 0, n_products_ = 0, n_delta_nets_ = 0;
    std::optional<OpenDeltaNet> delta_net_;
    float* hidden_ = nullptr;  // mail between the experts' phases
};

}  // namespace
}  // namespace program

Mailroom::Mailroom() {
    const size_t mail_bytes = 2 * kFloats * sizeof(float),
                 half_bytes = current_gpu().n_sms * sizeof(int);
    void* memory = nullptr;
    check(cudaMalloc(&memory, mail_bytes + half_bytes), "allocate the mailroom");
    memory_.reset(static_cast<float*>(memory), cudaFree);
    check(cudaMemset(mail(), 0xff, mail_bytes), "empty the mailroom");
    check(cudaMemset(halves(), 0, half_bytes), "empty the mailroom");
    // Kernels run on streams that do not wait for the default one.
    check(cudaStreamSynchronize(nullptr), "empty the mailroom");
}

bool runs_programs() {
    return current_gpu().capability == 90 && current_gpu().launches_cooperatively;
}

size_t launch_program(const std::vector<ProgramOp>& ops, const Mailroom& mailroom, uint64_t* stamps,
                      void* stream) {
    size_t count = 0;
    program::Linker trial(mailroom, nullptr);
    for (size_t i = 0; i < ops.size() && trial.add(ops[i]); ++i) {
        if (trial.is_whole()) count = i + 1;
    }
    if (count < program::kFewestOps) return 0;
    program::Linker linker(mailroom, stamps);
    for (size_t i = 0; i < count; ++i) linker.add(ops[i]);
    program::launch(linker.program(), stream);
    return count;
}

}  // namespace qn::cuda
