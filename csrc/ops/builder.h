// Collects the nodes of one step, in the order in which they will run.
#pragma once

#include <ggml-cpp.h>

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/device.h"
#include "base/tensor.h"

namespace qn {
namespace cuda {
struct ProgramOp;
}

// What a tuned kernel gets when it runs. Tensors have their addresses only by then.
struct Call {
    Tensor out;
    // 256-byte aligned, on the kernel's device, and shared by all kernels: what one leaves there
    // lasts until its op ends.
    void* workspace;
    // CPU: every thread calls the kernel, and a barrier follows. n_threads is at most
    // Builder::n_threads().
    int thread, n_threads;
    // CUDA: one thread calls the kernel, which may launch any number of grids on this stream and do
    // nothing else, as it may be under capture and then be replayed without another call.
    void* stream;
};

using Kernel = std::function<void(const Call&)>;

// Describes a CUDA kernel's work, so that the runtime may do it in one kernel with its neighbours'.
using AsProgramOp = std::function<void(Tensor out, cuda::ProgramOp&)>;

// The tokens of a step: several of one sequence, or one each of several. Activations are float32
// [width, tokens] with contiguous rows and any row stride; new ones start on a 32-byte boundary.
// After the last mixer they hold only the tokens whose logits are wanted.
struct Batch {
    int n_seqs = 1;
    int n_tokens = 1;  // of each sequence
    // A multiple of kKvBucket above every position. Steps that differ only in their tokens and in
    // positions below it reuse one graph.
    int n_kv = 0;

    int size() const { return n_seqs * n_tokens; }
};

// Zeros behind uploaded weights: ggml's kernels and ours read a little past a matrix's end.
inline constexpr size_t kUploadTailBytes = 2048;

class Builder {
public:
    // A run of nodes that the profile shows under one name.
    struct Phase {
        std::string name;
        const char* tier;
        const Device* device;
    };

    enum class Kind {
        stock,
        view,  // a stock node that computes nothing
        kernel,
        transfer,  // copies its source from the CPU to a GPU, or back
        upload,    // copies `weights` from RAM into its source, a scratch leaf on a GPU
    };

    struct Node {
        Tensor tensor;
        Kind kind;
        int phase;
        Kernel kernel{};
        void* workspace = nullptr;  // set by the runtime
        Tensor weights = nullptr;
        AsProgramOp as_program_op{};
    };

    // What the runtime allocates on a device apart from the nodes' results.
    struct Needs {
        std::vector<Tensor> leaves;
        size_t workspace_bytes = 0;
    };

    // A leaf that `fill` computes on the host from the step's positions, [Batch::size()].
    struct Input {
        Tensor tensor;
        const Device* device;
        std::function<void(const int32_t* positions, void* data)> fill;
        bool is_constant = false;  // filling it once is enough
    };

    Builder(const Batch& batch, int n_threads, size_t max_nodes);

    const Batch& batch() const { return batch_; }
    int n_threads() const { return n_threads_; }
    const Device& device() const { return *phases_.back().device; }

    // ---- For tuned tiers ----

    // Adds a node that runs `kernel` and yields a new contiguous tensor, which overlaps no source.
    // `sources` are the activations and inputs that it reads (null ones are skipped), not weights
    // or state. A kernel on the CPU must not throw.
    Tensor kernel(ggml_type type, Shape shape, const std::vector<Tensor>& sources, Kernel kernel,
                  size_t workspace_bytes = 0, AsProgramOp as_program_op = {});

    // Weights that are being uploaded count as sources. Null for others.
    Tensor if_uploaded(Tensor weights) const { return uploads_.count(weights) ? weights : nullptr; }

    // int32 [Batch::size()], on the current device: each token's index in its sequence.
    Tensor positions();

    // [width, tokens]: the elements from `first` on of each row of x.
    Tensor slice(Tensor x, int64_t first, int64_t width);

    // Names the nodes that follow, within the current op.
    void phase(std::string name);

    // ---- For the portable tier ----

    ggml_context* ctx() const { return ctx_.get(); }

    // Schedules a stock node, after those of its ancestors that are still missing.
    Tensor emit(Tensor t);

    // Made at most once for each key and device.
    Tensor once(const std::string& key, const std::function<Tensor()>& make);

    Tensor input(ggml_type type, Shape shape, decltype(Input::fill) fill);

    // A float32 leaf whose i-th element is value(i), made at most once for each key and device.
    Tensor constant(const std::string& key, Shape shape, std::function<float(int64_t)> value);

    // A leaf that nothing initialises.
    Tensor scratch(ggml_type type, Shape shape);

    // Whether the current device can run this stock node, and the user has nothing against it.
    bool supports(Tensor node) const;

    // ---- For Ops and the runtime ----

    void begin(Phase phase) { phases_.push_back(std::move(phase)); }
    const Device& device_of(Tensor activation) const { return *homes_.at(activation); }

    // A copy of x on the current device.
    Tensor transfer(Tensor x);

    // `weights`, copied from RAM into `room` on the current device. The copy is scheduled by the
    // first node that reads it, so that earlier ones need not wait for it.
    Tensor upload(Tensor weights, Tensor room);

    const Phase& phase_of(const Node& node) const { return phases_[node.phase]; }
    const std::vector<Phase>& phases() const { return phases_; }
    std::deque<Node>& nodes() { return nodes_; }
    const std::deque<Node>& nodes() const { return nodes_; }
    const std::vector<Input>& inputs() const { return inputs_; }
    const std::map<const Device*, Needs>& needs() const { return needs_; }
    ggml_cgraph* graph() const { return graph_; }

private:
    Tensor custom(Kind kind, ggml_type type, Shape shape, const std::vector<Tensor>& sources);

    Batch batch_;
    int n_threads_;
    ggml_context_ptr ctx_;
    ggml_cgraph* graph_;
    std::vector<Phase> phases_;
    std::deque<Node> nodes_;  // custom nodes point at theirs
    std::vector<Input> inputs_;
    std::map<std::pair<std::string, const Device*>, Tensor> once_;
    std::map<const Device*, Needs> needs_;
    std::unordered_map<Tensor, const Device*> homes_;
    std::unordered_map<Tensor, Node> uploads_;
};

}  // namespace qn
