// Collects the nodes of one step, in the order in which they will run.
#pragma once

#include <ggml-cpp.h>

#include <any>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/device.h"
#include "ops/step.h"

namespace qn {

struct CachedExperts;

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

// A kernel's work in its device's own terms, for a runner that can join it with its neighbours'.
using Describe = std::function<std::any(Tensor out)>;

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
        transfer,  // copies its source from the CPU to a GPU, or back, and adds a second one
        upload,    // copies `weights` from RAM into its source, a scratch leaf on a GPU
    };

    struct Node {
        Tensor tensor;
        Kind kind;
        int phase;
        Kernel kernel{};
        void* workspace = nullptr;  // set by the runtime
        Tensor weights = nullptr;
        const CachedExperts* cached = nullptr;  // an upload leaves those out
        Describe describe{};
        int n_early_blocks = 0;  // to run beside the kernel before, on a multiprocessor each
    };

    // What the runtime allocates on a device apart from the inputs and the nodes' results.
    struct Needs {
        std::vector<Tensor> scratch;
        size_t workspace_bytes = 0;
    };

    // A leaf that `fill` computes on the host before each run.
    struct Input {
        Tensor tensor;
        const Device* device;
        std::function<void(void* data)> fill;
    };

    // `step` must outlive the graph, and says what each run does.
    Builder(const Step& step, int n_threads, size_t max_nodes);

    const Step& step() const { return step_; }
    int n_threads() const { return n_threads_; }
    const Device& device() const { return *phases_.back().device; }

    // ---- For tuned tiers ----

    // Adds a node that runs `kernel` and yields a new contiguous tensor, which overlaps no source.
    // `sources` are the activations and inputs that it reads (null ones are skipped), not weights
    // or state. A kernel on the CPU must not throw.
    Tensor kernel(ggml_type type, Shape shape, const std::vector<Tensor>& sources, Kernel kernel,
                  size_t workspace_bytes = 0, Describe describe = {});

    // Adds a node that finishes `x`, a kernel's result, where it lies, and returns a view of it.
    Tensor kernel_in_place(Tensor x, std::vector<Tensor> sources, Kernel kernel);

    // Weights that are being uploaded count as sources. Null for others.
    Tensor if_uploaded(Tensor weights) const { return uploads_.count(weights) ? weights : nullptr; }

    // [width, tokens]: the elements from `first` on of each row of x.
    Tensor slice(Tensor x, int64_t first, int64_t width);

    // Names the nodes that follow, within the current op.
    void phase(std::string name);

    // ---- For the portable tier ----

    ggml_context* ctx() const { return ctx_.get(); }

    // The spans, for a graph that will serve no other lengths or addresses.
    const std::vector<Span>& bind_spans() {
        is_bound_ = true;
        return step_.spans;
    }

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
    // The same plus `addend`, which is there already. Only CUDA's runner can do it.
    Tensor transfer_add(Tensor x, Tensor addend);

    // `weights`, copied from RAM into `room` on the current device. The copy is scheduled by the
    // first node that reads it, so that earlier ones need not wait for it.
    Tensor upload(Tensor weights, const CachedExperts* cached, Tensor room);

    bool is_bound() const { return is_bound_; }
    const Phase& phase_of(const Node& node) const { return phases_[node.phase]; }
    const std::vector<Phase>& phases() const { return phases_; }
    std::deque<Node>& nodes() { return nodes_; }
    const std::deque<Node>& nodes() const { return nodes_; }
    const std::vector<Input>& inputs() const { return inputs_; }
    Needs needs(const Device& device) const {
        return needs_.count(&device) ? needs_.at(&device) : Needs{};
    }
    ggml_cgraph* graph() const { return graph_; }

private:
    Tensor custom(Kind kind, ggml_type type, Shape shape, const std::vector<Tensor>& sources);

    const Step& step_;
    bool is_bound_ = false;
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
