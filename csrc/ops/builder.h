// Collects the nodes of one step, in the order in which they will run.
#pragma once

#include <ggml-cpp.h>

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/device.h"
#include "base/tensor.h"

namespace qn {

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

// The tokens of a step: several of one sequence, or one each of several. Activations are float32
// [width, tokens] with contiguous rows and any row stride; new ones start on a 32-byte boundary.
struct Batch {
    int n_seqs = 1;
    int n_tokens = 1;  // of each sequence
    // A multiple of kKvBucket above every position. Steps that differ only in their tokens and in
    // positions below it reuse one graph.
    int n_kv = 0;

    int size() const { return n_seqs * n_tokens; }
};

class Builder {
public:
    // A run of nodes that the profile shows under one name.
    struct Phase {
        std::string name;
        const char* tier;
        const Device* device;
        double bytes = 0, flops = 0;
    };

    struct Node {
        Tensor tensor;
        int phase;
        Kernel kernel;  // empty for a stock node
    };

    // A leaf that `fill` computes on the host from the step's positions, [Batch::size()].
    struct Input {
        Tensor tensor;
        const Device* device;
        std::function<void(const int32_t* positions, void* data)> fill;
    };

    Builder(const Batch& batch, int n_threads, size_t max_nodes);

    const Batch& batch() const { return batch_; }
    int n_threads() const { return n_threads_; }
    const Device& device() const { return *phases_.back().device; }

    // ---- For tuned tiers ----

    // Adds a node that runs `kernel` and yields a new contiguous tensor, which overlaps no source.
    // `sources` are the activations and inputs that it reads (null ones are skipped), not weights or
    // state. A kernel on the CPU must not throw.
    Tensor kernel(ggml_type type, Shape shape, const std::vector<Tensor>& sources, Kernel kernel,
                  size_t workspace_bytes = 0);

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

    // A leaf that nothing initialises.
    Tensor scratch(ggml_type type, Shape shape);

    // ---- For Ops and the runtime ----

    void begin(Phase phase);
    std::deque<Phase>& phases() { return phases_; }
    const std::deque<Phase>& phases() const { return phases_; }
    const std::deque<Node>& nodes() const { return nodes_; }
    const std::vector<Input>& inputs() const { return inputs_; }
    const std::map<const Device*, size_t>& workspace_bytes() const { return workspace_bytes_; }
    ggml_cgraph* graph() const { return graph_; }

private:
    Batch batch_;
    int n_threads_;
    ggml_context_ptr ctx_;
    ggml_cgraph* graph_;
    std::deque<Phase> phases_;
    std::deque<Node> nodes_;
    std::vector<Input> inputs_;
    std::map<std::pair<std::string, const Device*>, Tensor> once_;
    std::map<const Device*, size_t> workspace_bytes_;
};

}  // namespace qn
