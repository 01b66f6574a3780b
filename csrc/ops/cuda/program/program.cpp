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

int n_tokens_of(const ProgramOp& op) {
    const auto count = [](const auto& what) {
        if constexpr (std::is_same_v<decltype(what), const ShortSpans&>) {
            return what.n_rows;
        } else {
            return what.input.n_tokens;
        }
    };
    return std::visit(count, op.what);
}

// A row of floats for each token.
struct Area {
    const float* data;
    int size, stride, n_rows;

    const float* end() const { return data + (n_rows - 1) * stride + size; }
    bool meets(const Area& other) const { return data < other.end() && other.data < end(); }
    bool holds(const Area& other) const {
        return stride == other.stride && data <= other.data && other.end() <= end();
    }
    bool operator==(const Area& other) const { return holds(other) && other.holds(*this); }
};

class Linker {
public:
    Linker(int n_tokens, int n_spare, const Exchange& exchange, uint64_t* stamps)
        : stamps_(stamps) {
        program_.n_tokens = n_tokens;
        program_.resources = Resources::of(current_gpu(), n_tokens, n_spare);
        program_.exchange = exchange.values(), program_.turnovers = exchange.turnovers();
        reserve(1);  // for the count of readers
    }

    // After a failure the program is of no further use.
    bool add(const ProgramOp& op) {
        // The last op publishes nothing, so its result may have any size.
        program_.n_published = n_floats_;
        if (program_.n_passes == kMaxPasses || n_tokens_of(op) != program_.n_tokens ||
            program_.n_tokens > program_.resources.most_tokens ||
            n_floats_ > (program_.n_tokens > 1 ? Exchange::kTokenFloats : Exchange::kFloats) ||
            !std::visit([this](const auto& what) { return link(what); }, op.what))
            return false;
        if (stamps_) last_pass().stamp = stamps_++;
        return std::all_of(results_.begin(), results_.end(), [&](const Result& r) {
            return r.guard == kUnguarded || r.guard > last_reader_;
        });
    }

    // Whether it may end here.
    bool is_whole() const { return !delta_net_ && !hidden_; }

    // Smaller kernels start sooner, and with early launches they overlap. It takes some ops to
    // repay that, or a lone token's weights that are better streamed.
    bool is_worthwhile() const {
        constexpr int64_t kManyBytes = 32 << 20;
        const Gpu& gpu = current_gpu();
        const int n_passes = program_.n_passes;
        if (program_.n_tokens == 1)
            return n_passes >= (gpu.has_early_launch ? 6 : 3) || dense_bytes_ >= kManyBytes;
        // Crews must find their weights in L2, in less time than the kernels would take to start.
        return n_passes >= 4 &&
               repeated_bytes_ <= int64_t(n_passes) * std::min(gpu.l2_bytes / 4, 11 << 20);
    }

    void launch(void* stream) {
        last_pass().published = nullptr;
        for (const Result& result : results_) {
            if (result.guard == kUnguarded || !*result.destination) continue;
            program_.passes[last_reader_].ends_reading = true;
            program_.passes[result.guard].awaits_readers = true;
        }
        program::launch(program_, stream);
    }

private:
    static constexpr int kUnguarded = -1;

    struct Result {
        Area area;
        const float* published;
        float** destination;  // in the pass that writes it
        int guard;            // the pass that must await the readers of what it replaces
    };

    // A delta net whose projection has yet to come.
    struct OpenDeltaNet {
        Area y;
        const float* published;
        float eps;
    };

    bool link(const Projection& p) {
        const int width = p.width();
        const auto residual = read(area(p.residual, width));
        if (!residual || (p.residual.data && p.n_matrices > 1) || !add_dense(p, width))
            return false;
        last_pass().residual = *residual;
        return true;
    }

    bool link(const GatedProjection& p) { return add_dense(p, p.matrices[0].n_out); }

    bool link(ShortSpans args) {
        const DeltaHeads& heads = args.heads;
        const int width = heads.value_width();
        const auto to_published = [&](Rows& rows, int size) {
            return rows.data = find_published(area(rows, size));
        };
        const bool is_covered = args.net.n_taps == kMaxConvTaps && heads.key_dim == kDeltaDim &&
                                heads.value_dim == kDeltaDim && heads.group() <= kMaxGroup &&
                                args.k.data == args.q.data + heads.key_width() &&
                                args.v.data == args.k.data + heads.key_width();
        if (!is_covered || !is_whole() || program_.n_delta_nets == kMaxDeltaNets ||
            !to_published(args.q, heads.channels()) || !to_published(args.v, width) ||
            !to_published(args.net.z, width) || !to_published(args.g, heads.n_value) ||
            !to_published(args.beta, heads.n_value))
            return false;
        Pass& pass = program_.passes[program_.n_passes++];
        pass.kind = Work::kDeltaNet, pass.delta_net = program_.n_delta_nets;
        pass.n_slots = args.n_seqs, pass.n_out = width, pass.published = reserve(2 * width);
        delta_net_ = {area(Rows{args.y, width}, width), pass.published, args.net.eps};
        args.y = pass.published;
        program_.is_plain = args.is_plain;
        program_.delta_nets[program_.n_delta_nets++] = args;
        return true;
    }

    bool link(const ExpertsUp& m) {
        const auto x = read(area(m.input.x, m.gate[0].n_in));
        if (!x || !is_whole() || program_.n_choices == kMaxChoices || !add_experts(m, *x))
            return false;
        last_pass().choice = program_.n_choices++;
        last_pass().published = hidden_ = reserve(m.n_used * m.gate[0].n_out + m.gate[1].n_out);
        return true;
    }

    bool link(const ExpertsDown& m) {
        const int width = m.down[0].n_out;
        const auto residual = read(area(m.residual, width));
        if (!residual || !hidden_ ||
            !add_experts(m, {std::exchange(hidden_, nullptr), kTokenStride, true}))
            return false;
        Pass& pass = last_pass();
        pass.choice = program_.n_choices - 1, pass.residual = *residual;
        store(area(m.y, width));
        return true;
    }

    template <class Dense>
    bool add_dense(const Dense& p, int width) {
        const Area input = area(p.input.x, p.matrices[0].n_in);
        const auto net = std::exchange(delta_net_, {});
        const auto x = net ? Source{net->published, kTokenStride, true} : read(input);
        const bool is_next = net ? !p.input.norm && input == net->y : follows(input);
        if (!x || !is_next || hidden_ || !add_product(p, *x)) return false;
        Pass& pass = last_pass();
        if (net) {
            pass.squares = net->published + input.size, pass.eps = net->eps;
            pass.normed = p.input.x.data;
            // Multipliers store it, once the finishers are through the pass before.
            add_result(input, nullptr, &pass.normed, program_.n_passes - 2);
        }
        store(area(p.y, width));
        int64_t bytes = 0;
        for (int i = 0; i < p.n_matrices; ++i) {
            const int64_t own = int64_t(p.matrices[i].n_out) * p.matrices[i].row_bytes;
            bytes += own;
            repeated_bytes_ += own * (pass.shares[std::min(i, pass.n_shares - 1)].n_crews - 1);
        }
        dense_bytes_ += bytes;
        constexpr int64_t kSlabBytes = 64 << 20;  // with more, the slab form's kernel is the faster
        return program_.n_tokens == 1 || bytes <= kSlabBytes;
    }

    // Logits are awaited four at a time.
    template <class Phase>
    bool add_experts(const Phase& m, Source x) {
        const float* const logits = find_published(area(m.logits, m.n_experts));
        const float* const shared_logit =
            m.has_shared() ? find_published(area(m.shared_logit, 1)) : logits;
        if (!logits || !shared_logit || m.n_experts % 4 || !add_product(m, x)) return false;
        last_pass().logits = logits, last_pass().shared_logit = shared_logit;
        return true;
    }

    template <class Product>
    bool add_product(const Product& product, Source x) {
        const ProductInput& input = product.input;
        auto pass = partition(product, program_.resources);
        if (!pass) return false;
        if (input.books.bytes > program_.books.bytes) program_.books = input.books;
        pass->x = x, pass->eps = input.eps;
        program_.passes[program_.n_passes++] = *pass;
        return true;
    }

    Pass& last_pass() { return program_.passes[program_.n_passes - 1]; }

    template <class Strided>
    Area area(const Strided& rows, int size) const {
        return {rows.data, size, program_.n_tokens > 1 ? int(rows.stride) : 0, program_.n_tokens};
    }

    float* reserve(int n_floats) {
        return program_.exchange + std::exchange(n_floats_, n_floats_ + round_up(n_floats, 32));
    }

    // Gives the last pass the places of its result.
    void store(const Area& y) {
        Pass& pass = last_pass();
        pass.y = const_cast<float*>(y.data), pass.y_stride = y.stride;
        pass.published = reserve(y.size);
        add_result(y, pass.published, &pass.y, program_.n_passes - 1);
    }

    // Nothing orders the stores of two passes, so of two results in one place only the later is
    // stored.
    void add_result(const Area& area, const float* published, float** destination, int pass) {
        for (Result& result : results_) {
            if (result.area.meets(area)) *result.destination = nullptr;
        }
        const bool is_guarded =
            program_.n_tokens > 1 && std::any_of(inputs_.begin(), inputs_.end(),
                                                 [&](const Area& x) { return x.meets(area); });
        results_.push_back({area, published, destination, is_guarded ? pass : kUnguarded});
    }

    // Whether this is all of the last result, if there is one. Only waiting for that keeps a pass
    // from overwriting what those before it still read of its token.
    bool follows(const Area& x) const { return results_.empty() || x == results_.back().area; }

    // Nothing, if it is neither all published nor all from before the program.
    std::optional<Source> find(const Area& area) const {
        const auto found = std::find_if(results_.rbegin(), results_.rend(),
                                        [&](const Result& r) { return r.area.meets(area); });
        if (!area.data || found == results_.rend()) return Source{area.data, area.stride, false};
        if (!found->published || !found->area.holds(area)) return {};
        return Source{found->published + (area.data - found->area.data), kTokenStride, true};
    }

    // For the next pass.
    std::optional<Source> read(const Area& area) {
        const auto source = find(area);
        if (area.data && source && !source->is_published)
            inputs_.push_back(area), last_reader_ = program_.n_passes;
        return source;
    }

    const float* find_published(const Area& area) const {
        const auto source = find(area);
        return source && source->is_published ? source->data : nullptr;
    }

    Program program_{};
    uint64_t* stamps_;
    std::vector<Area> inputs_;  // from before the program
    int last_reader_ = 0;       // of them
    std::vector<Result> results_;
    int n_floats_ = 0;
    int64_t dense_bytes_ = 0, repeated_bytes_ = 0;  // the latter for further crews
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
        program::Program empty{};
        empty.resources.n_blocks = current_gpu().n_sms;
        program::launch(empty, nullptr);
    } catch (const Error&) {
        return false;
    }
    return true;
}

size_t launch_program(const std::vector<ProgramOp>& ops, int n_spare, const Exchange& exchange,
                      uint64_t* stamps, void* stream) {
    if (ops.empty()) return 0;
    const int n_tokens = program::n_tokens_of(ops[0]);
    size_t count = 0;
    program::Linker trial(n_tokens, n_spare, exchange, nullptr);
    for (size_t i = 0; i < ops.size() && trial.add(ops[i]); ++i) {
        if (trial.is_whole() && trial.is_worthwhile()) count = i + 1;
    }
    if (count == 0) return 0;
    program::Linker linker(n_tokens, n_spare, exchange, stamps);
    for (size_t i = 0; i < count; ++i) linker.add(ops[i]);
    linker.launch(stream);
    return count;
}

}  // namespace qn::cuda
