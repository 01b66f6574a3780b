// Links a program's passes: each finds its inputs among the results of those before.
#include "ops/cuda/program/program.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/program/partition.h"

namespace qn::cuda {
namespace program {
namespace {

class Linker {
public:
    Linker(const Exchange& exchange, uint64_t* stamps) : stamps_(stamps) {
        program_.resources = Resources::of(current_gpu());
        program_.exchange = exchange.values(), program_.turnovers = exchange.turnovers();
    }

    // After a failure the program is of no further use.
    bool add(const ProgramOp& op) {
        // The last op publishes nothing, so its result may have any size.
        program_.n_published = n_floats_;
        if (program_.n_passes == kMaxPasses || n_floats_ > Exchange::kFloats ||
            !std::visit([this](const auto& what) { return link(what); }, op.what))
            return false;
        if (stamps_) last_pass().stamp = stamps_++;
        return true;
    }

    // Whether it may end here.
    bool is_whole() const { return !delta_net_ && !hidden_; }

    // Smaller kernels start sooner, and with early launches they overlap. It takes some ops to
    // repay that, or weights that are better streamed.
    bool is_worthwhile() const {
        constexpr int64_t kManyBytes = 32 << 20;
        return program_.n_passes >= (current_gpu().has_early_launch ? 6 : 3) ||
               dense_bytes_ >= kManyBytes;
    }

    void launch(void* stream) {
        last_pass().published = nullptr;
        program::launch(program_, stream);
    }

private:
    struct Span {
        const float* data;
        int size;

        bool operator==(const Span& other) const {
            return data == other.data && size == other.size;
        }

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
        const int last = p.n_matrices - 1, width = p.width();
        const auto residual = find({p.residual.data, width});
        if (!residual || (p.residual.data && last > 0) || !add_dense(p, width)) return false;
        last_pass().residual = *residual;
        for (int i = 0; i <= last; ++i) note(p.offsets[i], p.matrices[i].n_out);
        return true;
    }

    bool link(const GatedProjection& p) {
        if (!add_dense(p, p.matrices[0].n_out)) return false;
        note(0, p.matrices[0].n_out);
        return true;
    }

    bool link(DeltaArgs args) {
        const DeltaHeads& heads = args.heads;
        const int width = heads.value_width();
        const auto to_published = [&](Rows& rows, int size) {
            return rows.data = find_published({rows.data, size});
        };
        const bool is_covered = args.is_net && args.net.n_taps == kMaxConvTaps &&
                                args.n_seqs * args.n_tokens == 1 && heads.key_dim == kDeltaDim &&
                                heads.value_dim == kDeltaDim &&
                                args.k.data == args.q.data + heads.key_width() &&
                                args.v.data == args.k.data + heads.key_width();
        if (!is_covered || !is_whole() || program_.n_delta_nets == kMaxDeltaNets ||
            !to_published(args.q, heads.channels()) || !to_published(args.v, width) ||
            !to_published(args.net.z, width) || !to_published(args.g, heads.n_value) ||
            !to_published(args.beta, heads.n_value))
            return false;
        Pass& pass = program_.passes[program_.n_passes++];
        pass.kind = Work::kDeltaNet, pass.delta_net = program_.n_delta_nets;
        pass.n_out = width, pass.published = reserve(2 * width);
        program_.delta_nets[program_.n_delta_nets++] = args;
        delta_net_ = {{args.y, width}, pass.published, args.net.eps};
        return true;
    }

    bool link(const ExpertsUp& m) {
        const auto x = find({m.input.x.data, m.gate[0].n_in});
        if (!x || !is_whole() || program_.n_choices == kMaxChoices || !add_experts(m, *x))
            return false;
        last_pass().choice = program_.n_choices++;
        last_pass().published = hidden_ = reserve(m.n_used * m.gate[0].n_out + m.gate[1].n_out);
        return true;
    }

    bool link(const ExpertsDown& m) {
        const int width = m.down[0].n_out;
        const auto residual = find({m.residual.data, width});
        if (!residual || !hidden_ || !add_experts(m, {std::exchange(hidden_, nullptr), true}))
            return false;
        Pass& pass = last_pass();
        pass.choice = program_.n_choices - 1, pass.norm = nullptr, pass.residual = *residual;
        store({m.y.data, width}), note(0, width);
        return true;
    }

    template <class Dense>
    bool add_dense(const Dense& p, int width) {
        const Span input{p.input.x.data, p.matrices[0].n_in};
        const auto net = std::exchange(delta_net_, {});
        const auto x = net ? Source{net->published, true} : find(input);
        const bool is_next = net ? !p.input.norm && input == net->y : follows(input);
        if (!x || !is_next || hidden_ || !add_product(p, *x)) return false;
        if (net) {
            Pass& pass = last_pass();
            pass.squares = net->published + input.size, pass.eps = net->eps;
            pass.normed = p.input.x.data;
            overwrite(input);
            results_.push_back({input, nullptr, &pass.normed});
        }
        store({p.y.data, width});
        for (const Matrix& m : p.matrices) dense_bytes_ += int64_t(m.n_out) * m.row_bytes;
        return true;
    }

    // Logits are awaited four at a time.
    template <class Phase>
    bool add_experts(const Phase& m, Source x) {
        const float* const logits = find_published({m.logits.data, round_up(m.n_experts, 4)});
        const float* const shared_logit =
            m.has_shared() ? find_published({m.shared_logit.data, 1}) : logits;
        if (!logits || !shared_logit || !add_product(m, x)) return false;
        last_pass().logits = logits, last_pass().shared_logit = shared_logit;
        return true;
    }

    template <class Product>
    bool add_product(const Product& product, Source x) {
        const ProductInput& input = product.input;
        auto pass = input.n_tokens == 1 ? partition(product, program_.resources) : std::nullopt;
        if (!pass) return false;
        if (input.books.bytes > program_.books.bytes) program_.books = input.books;
        pass->x = x, pass->norm = input.norm, pass->eps = input.eps;
        program_.passes[program_.n_passes++] = *pass;
        return true;
    }

    Pass& last_pass() { return program_.passes[program_.n_passes - 1]; }

    float* reserve(int n_floats) {
        return program_.exchange + std::exchange(n_floats_, n_floats_ + round_up(n_floats, 32));
    }

    // Gives the last pass the places of its result.
    void store(Span y) {
        overwrite(y);
        last_pass().y = const_cast<float*>(y.data), last_pass().published = reserve(y.size);
    }

    // The last pass writes these floats of its result.
    void note(int offset, int size) {
        Pass& pass = last_pass();
        results_.push_back({{pass.y + offset, size}, pass.published + offset, &pass.y});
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
    bool follows(Span x) const { return results_.empty() || x == last_; }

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
    int n_floats_ = 0;
    int64_t dense_bytes_ = 0;
    std::optional<OpenDeltaNet> delta_net_;
    float* hidden_ = nullptr;  // published between the experts' phases
};

}  // namespace
}  // namespace program

Exchange::Exchange() {
    const size_t value_bytes = 2 * kFloats * sizeof(float),
                 turnover_bytes = current_gpu().n_sms * sizeof(Turnover);
    void* memory = nullptr;
    check(cudaMalloc(&memory, value_bytes + turnover_bytes), "allocate the exchange");
    memory_.reset(static_cast<float*>(memory), cudaFree);
    check(cudaMemset(values(), 0xff, value_bytes), "empty the exchange");
    check(cudaMemset(turnovers(), 0, turnover_bytes), "empty the exchange");
    // Kernels run on streams that do not wait for the default one.
    check(cudaStreamSynchronize(nullptr), "empty the exchange");
}

// The driver refuses a cooperative launch whose blocks cannot all be resident.
bool runs_programs() {
    if (!current_gpu().has_cooperative_launch) return false;
    try {
        program::launch({}, nullptr);
    } catch (const Error&) {
        return false;
    }
    return true;
}

size_t launch_program(const std::vector<ProgramOp>& ops, const Exchange& exchange, uint64_t* stamps,
                      void* stream) {
    size_t count = 0;
    program::Linker trial(exchange, nullptr);
    for (size_t i = 0; i < ops.size() && trial.add(ops[i]); ++i) {
        if (trial.is_whole() && trial.is_worthwhile()) count = i + 1;
    }
    if (count == 0) return 0;
    program::Linker linker(exchange, stamps);
    for (size_t i = 0; i < count; ++i) linker.add(ops[i]);
    linker.launch(stream);
    return count;
}

}  // namespace qn::cuda
