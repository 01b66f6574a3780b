// The workspace of an op that prepares its tokens and then multiplies them.
#pragma once

#include "ops/builder.h"
#include "ops/cpu/products/layout.h"
#include "ops/cpu/products/ranges.h"

namespace qn::cpu {

// With few tokens every thread prepares a copy of its own, which costs less than a barrier. With
// more, nodes of their own prepare one copy for all.
class Workspace {
public:
    Workspace(int n_tokens, int n_threads)
        : repeated_(n_tokens <= 4), n_threads_(size_t(n_threads)) {}

    bool is_repeated() const { return repeated_; }

    Layout shared, prepared, own;

    size_t bytes() const {
        return shared.bytes() + (repeated_ ? n_threads_ : 1) * prepared.bytes() +
               n_threads_ * own.bytes();
    }

    // Where the three layouts lie for one thread.
    struct Memory {
        char *shared, *own, *prepared;
    };

    Memory memory(const Call& call) const {
        char* first = static_cast<char*>(call.workspace);
        char* owns = first + shared.bytes();
        char* copies = owns + n_threads_ * own.bytes();
        return {first, owns + call.thread * own.bytes(),
                copies + (repeated_ ? call.thread * prepared.bytes() : 0)};
    }

    // Calls prepare(token) for the tokens that fall to this thread.
    template <class Prepare>
    void each_token(const Call& call, RangeQueue& queue, int n_tokens, Prepare prepare) const {
        const auto run = [&](RangeQueue::Claim claim) {
            for (int i = 0; i < claim.count; ++i) prepare(claim.first + i);
            return claim.count;
        };
        if (repeated_) {
            run({0, n_tokens, false});
        } else {
            queue.share(n_tokens, n_tokens, call.thread, call.n_threads, run);
        }
    }

private:
    bool repeated_;
    size_t n_threads_;
};

// A node that leaves its results in the workspace. Later ones name it as a source.
inline Tensor workspace_node(Builder& b, const Workspace& workspace,
                             const std::vector<Tensor>& sources, Kernel kernel) {
    return b.kernel(GGML_TYPE_F32, {1}, sources, std::move(kernel), workspace.bytes());
}

}  // namespace qn::cpu
