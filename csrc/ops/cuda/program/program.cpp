// Links a program's passes: each finds its inputs among the results of those before.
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
    Linker(const Exchange& exchange, uint64_t* stamps) : stamps_(stamps) {
        program_.published = exchange.values(), program_.halves = exchange.halves();
    }

    // After a failure the program is of no further use.
    bool add(const ProgramOp& op) {
        const int first = program_.n_passes;
        if (!std::visit([this](const auto& what) { return link(what); }, op.what)) return false;
        if (stamps_) program_.passes[first].stamp = stamps_++;
        return n_floats_ <= Exchange::kFloats;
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
        const float* published;
        float** destination;  // in the pass that writes it
    };

    // A delta net whose projection has yet to come.
    struct OpenDeltaNet {
        Span y;
        const float* published;
        float eps;
    };

    bool link(const Projection& p) {
        const int n_in = p.matrices[0].n_in, last = p.n_matrices - 1;
        const int width = p.offsets[last] + p.matrices[last].n_out;
        const auto x =
            delta_net_ ? Source{delta_net_->published, true} : find({p.input.x.data, n_in});
        const auto residual = find({p.residual.data, width});
        if (!x || !residual || hidden_ || (p.residual.data && last > 0)) return false;
        if (!delta_net_ && !follows({p.input.x.data, n_in})) return false;
        const int first = program_.n_passes;
        float* const published = reserve(width);
        const bool added = add_passes(partition(p), p.input, [&](Pass& pass) {
            pass.x = *x, pass.residual = *residual, pass.published = published, pass.y = p.y.data;
            if (delta_net_) pass.squares = delta_net_->published + n_in, pass.eps = delta_net_->eps;
        });
        if (!added) return false;
        if (const auto net = std::exchange(delta_net_, {})) {
            if (p.input.norm || p.input.x.data != net->y.data || n_in != net->y.size) return false;
            program_.passes[first].normed = const_cast<float*>(net->y.data);
            overwrite(net->y);
            results_.push_back({net->y, nullptr, &program_.passes[first].normed});
        }
        overwrite({p.y.data, width});
        for (int i = 0; i <= last; ++i)
            note({p.y.data + p.offsets[i], p.matrices[i].n_out}, published + p.offsets[i], first);
        return true;
    }

    bool link(const GatedProjection&) { return false; }

    bool link(DeltaArgs args) {
        const DeltaHeads& heads = args.heads;
        const int n_parts = heads.n_value * kHeadParts, width = heads.value_width();
        const auto to_published = [&](Rows& rows, int size) {
            return rows.data = find_published({rows.data, size});
        };
        const bool is_covered = args.is_net && args.net.n_taps == kMaxConvTaps &&
                                args.n_seqs * args.n_tokens == 1 && heads.key_dim == kDeltaDim &&
                                heads.value_dim == kDeltaDim &&
                                n_parts <= kFinishers * current_gpu().n_sms &&
                                args.k.data == args.q.data + heads.key_width() &&
                                args.v.data == args.k.data + heads.key_width();
        if (!is_covered || !is_whole() || n_delta_nets_ == kMaxDeltaNets ||
            program_.n_passes == kMaxPasses || !to_published(args.q, heads.channels()) ||
            !to_published(args.v, width) || !to_published(args.net.z, width) ||
            !to_published(args.g, heads.n_value) || !to_published(args.beta, heads.n_value))
            return false;
        Pass& pass = program_.passes[program_.n_passes++];
        pass.kind = Work::kDeltaNet, pass.delta_net = n_delta_nets_;
        pass.published = reserve(2 * width);
        program_.delta_nets[n_delta_nets_++] = args;
        delta_net_ = {{args.y, width}, pass.published, args.net.eps};
        return true;
    }

    bool link(const ExpertsUp& m) {
        const auto x = find({m.input.x.data, m.gate[0].n_in});
        if (!x || !is_whole()) return false;
        hidden_ = reserve(m.n_used * m.gate[0].n_out + m.gate[1].n_out);
        return add_experts(m, [&](Pass& pass) { pass.x = *x, pass.published = hidden_; });
    }

    bool link(const ExpertsDown& m) {
        const Span y{m.y.data, m.down[0].n_out};
        const auto residual = find({m.residual.data, y.size});
        if (!residual || !hidden_) return false;
        const int first = program_.n_passes;
        const Source x{std::exchange(hidden_, nullptr), true};
        float* const published = reserve(y.size);
        const bool added = add_experts(m, [&](Pass& pass) {
            pass.x = x, pass.norm = nullptr, pass.residual = *residual;
            pass.published = published, pass.y = m.y.data;
        });
        overwrite(y), note(y, published, first);
        return added;
    }

    // Logits are awaited four at a time.
    template <class Phase, class Bind>
    bool add_experts(const Phase& m, Bind bind) {
        const float* const logits = find_published({m.logits.data, round_up(m.n_experts, 4)});
        const float* const shared_logit =
            m.has_shared() ? find_published({m.shared_logit.data, 1}) : logits;
        return logits && shared_logit && add_passes(partition(m), m.input, [&](Pass& pass) {
                   pass.logits = logits, pass.shared_logit = shared_logit;
                   pass.n_experts = m.n_experts, pass.n_used = m.n_used;
                   bind(pass);
               });
    }

    template <class Bind>
    bool add_passes(std::vector<Pass> passes, const ProductInput& input, Bind bind) {
        if (input.n_tokens != 1 || program_.n_passes + passes.size() > kMaxPasses) return false;
        if (input.books) program_.books = input.books;
        for (Pass& pass : passes) {
            pass.norm = input.norm, pass.eps = input.eps;
            pass.from_top = n_products_++ % 2;
            bind(pass);
            n_pieces_ += count_pieces(pass);
            program_.passes[program_.n_passes++] = pass;
        }
        return !passes.empty() && n_pieces_ <= kMaxPieces;
    }

    float* reserve(int n_floats) {
        return program_.published + std::exchange(n_floats_, n_floats_ + round_up(n_floats, 32));
    }

    // The passes from `first` on write this.
    void note(Span span, const float* published, int first) {
        for (int i = first; i < program_.n_passes; ++i)
            results_.push_back({span, published, &program_.passes[i].y});
    }

    // Nothing orders the stores of two passes, so of two results in one place only the later is
    // stored.
    void overwrite(Span span) {
        last_ = span;
        for (Result& result : results_) {
            if (result.span.meets(span)) *result.destination = nullptr;
        }
    }

    // Whether this is all of the last result, if there is one. Only waiting for that keeps a pass
    // from overwriting what those before it still read.
    bool follows(Span x) const {
        return results_.empty() || (x.data == last_.data && x.size == last_.size);
    }

    // Nothing, if it is neither all published nor all from before the program.
    std::optional<Source> find(Span span) const {
        const auto found = std::find_if(results_.rbegin(), results_.rend(),
                                        [&](const Result& r) { return r.span.meets(span); });
        if (!span.data || found == results_.rend()) return Source{span.data, false};
        const auto offset = span.data - found->span.data;
        if (!found->published || offset < 0 || offset + span.size > found->span.size) return {};
        return Source{found->published + offset, true};
    }

    const float* find_published(Span span) const {
        const auto source = find(span);
        return source && source->is_published ? source->data : nullptr;
    }

    Program program_{};
    uint64_t* stamps_;
    std::vector<Result> results_;
    Span last_{};
    int n_floats_ = 0, n_pieces_ = 0, n_products_ = 0, n_delta_nets_ = 0;
    std::optional<OpenDeltaNet> delta_net_;
    float* hidden_ = nullptr;  // published between the experts' phases
};

}  // namespace
}  // namespace program

Exchange::Exchange() {
    const size_t value_bytes = 2 * kFloats * sizeof(float),
                 half_bytes = current_gpu().n_sms * sizeof(int);
    void* memory = nullptr;
    check(cudaMalloc(&memory, value_bytes + half_bytes), "allocate the exchange");
    memory_.reset(static_cast<float*>(memory), cudaFree);
    check(cudaMemset(values(), 0xff, value_bytes), "empty the exchange");
    check(cudaMemset(halves(), 0, half_bytes), "empty the exchange");
    // Kernels run on streams that do not wait for the default one.
    check(cudaStreamSynchronize(nullptr), "empty the exchange");
}

bool runs_programs() { return current_gpu().has_wgmma && current_gpu().has_cooperative_launch; }

size_t launch_program(const std::vector<ProgramOp>& ops, const Exchange& exchange, uint64_t* stamps,
                      void* stream) {
    size_t count = 0;
    program::Linker trial(exchange, nullptr);
    for (size_t i = 0; i < ops.size() && trial.add(ops[i]); ++i) {
        if (trial.is_whole()) count = i + 1;
    }
    if (count < program::kFewestOps) return 0;
    program::Linker linker(exchange, stamps);
    for (size_t i = 0; i < count; ++i) linker.add(ops[i]);
    program::launch(linker.program(), stream);
    return count;
}

}  // namespace qn::cuda
