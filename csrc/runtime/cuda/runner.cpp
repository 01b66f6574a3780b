#include "runtime/cuda/runner.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "base/log.h"
#include "ops/cuda/program/program.h"
#include "ops/experts.h"
#include "runtime/cuda/copy.h"
#include "runtime/cuda/stamp.h"
#include "runtime/cuda/uploader.h"
#include "runtime/segments.h"

namespace qn::cuda {
namespace {

using Kind = Builder::Kind;

// One GPU's share of the runner.
struct Lane {
    Stream stream;
    Event sent;                        // to the CPU
    std::optional<Exchange> exchange;  // if the GPU runs programs
    std::optional<UploadLink> link;
    std::optional<Uploader> uploader;  // during a step
};

// A segment, and what running it has taught us.
struct Leg {
    Segment segment;
    std::vector<const Builder::Node*> nodes{};  // but for views
    bool capturable = true;                     // uploads need the host each time
    bool uses_ram = false;
    int n_spare = 0;  // multiprocessors that its programs leave idle
    GraphExec captured{};
    std::vector<int> phases{};  // that end at its second, third, ... stamp
};

// ggml falls back to ordinary memory when it cannot lock any.
bool is_pinned(const ggml_tensor* x) {
    return ggml_backend_buffer_is_host(x->buffer) &&
           ggml_backend_buffer_get_type(x->buffer) != ggml_backend_cpu_buffer_type();
}

using Lanes = std::map<const Device*, Lane>;

class CudaPlan final : public Plan {
public:
    CudaPlan(const Backends& backends, Lanes& lanes, GraphMemory& memory, Builder& builder,
             bool profile, bool repeats)
        : backends_(backends),
          lanes_(lanes),
          memory_(memory),
          builder_(&builder),
          profile_(profile),
          repeats_(repeats) {
        allocate(builder);
        list_uploads();
        measured_.assign(builder.phases().size(), {});
        for (Segment& segment : cut_into_segments(builder, profile)) {
            Leg& leg = legs_.emplace_back(Leg{std::move(segment)});
            for (size_t i = leg.segment.first; i < leg.segment.end; ++i) {
                Builder::Node& node = builder.nodes()[i];
                if (node.kind == Kind::view) continue;
                leg.uses_ram |= node.kind == Kind::upload || node.kind == Kind::transfer;
                if (!leg.nodes.empty() && writes_to_ram(*leg.nodes.back(), node)) {
                    node.kind = Kind::view;
                    continue;
                }
                leg.nodes.push_back(&node);
                leg.n_spare = std::max(leg.n_spare, node.n_early_blocks);
                leg.capturable &= node.kind != Kind::upload;
                count_launches(node, leg.segment.graph != nullptr);
            }
        }
    }

    void run() override {
        write_inputs();
        for (Measured& measured : measured_) measured.seconds = 0;
        try {
            begin_uploads();
            for (size_t i = 0; i < legs_.size(); ++i) {
                if (legs_[i].segment.graph) {
                    run_with_ggml(legs_[i].segment);
                } else if (runs_beside_cpu(i + 1)) {
                    run_ahead(legs_[i], legs_[i + 1]), ++i;
                } else {
                    run_on_stream(legs_[i]);
                }
            }
        } catch (...) {
            end_uploads();
            throw;
        }
        end_uploads();
        ++n_runs_;
    }

private:
    void allocate(Builder& builder) {
        // The CPU's results are page-locked, so that copies to and from them can be captured.
        memory_.place_results(builder, staging_type(*backends_.front().device));
        if (!profile_) return;
        const size_t bytes = (builder.nodes().size() + 1) * sizeof(uint64_t);
        for (const auto& [device, lane] : lanes_)
            stamps_[device] = Buffer(*device, device->buffer_type(), bytes, "a profile");
    }

    // A lone token's product that only the graph's caller wants writes it to RAM by itself, as its
    // rows are finished, and then the copy is left out. Returns whether that is so.
    bool writes_to_ram(const Builder::Node& product, const Builder::Node& copy) const {
        Tensor from = product.tensor, to = copy.tensor;
        const auto reads_it = [&](const Builder::Node& node) {
            return std::count(node.tensor->src, node.tensor->src + GGML_MAX_SRC, from) > 0;
        };
        const auto& nodes = builder_->nodes();
        if (copy.kind != Kind::transfer || !(to->flags & GGML_TENSOR_FLAG_OUTPUT) ||
            to->src[0] != from || !product.describe || from->ne[1] > 1 ||
            from->flags & GGML_TENSOR_FLAG_OUTPUT || !is_pinned(to) ||
            std::count_if(nodes.begin(), nodes.end(), reads_it) > 1)
            return false;
        from->data = to->data;
        return true;
    }

    void list_uploads() {
        for (const Builder::Node& node : builder_->nodes()) {
            if (node.kind != Kind::upload) continue;
            const Device& device = *builder_->phase_of(node).device;
            Lane& lane = lanes_.at(&device);
            select(device);
            if (!lane.link) lane.link.emplace(device, builder_->n_threads());
            uploads_[&device].push_back(&node);
        }
    }

    void begin_uploads() {
        for (const auto& [device, nodes] : uploads_) {
            std::vector<Upload> uploads;
            for (const Builder::Node* node : nodes) {
                uploads.push_back({node->weights, {}, row<char>(node->tensor)});
                for (int e = 0; e < node->weights->ne[2]; ++e) {
                    if (!node->cached || !node->cached->places[e])
                        uploads.back().experts.push_back(e);
                }
            }
            lanes_.at(device).uploader.emplace(*lanes_.at(device).link, std::move(uploads));
        }
    }

    void end_uploads() {
        for (auto& [device, lane] : lanes_) lane.uploader.reset();
    }

    void write_inputs() {
        memory_.write_inputs(
            *builder_, [&](const Device& device, const DeviceBytes& target, const char* image) {
                check(cudaMemcpyAsync(target.data, image, target.size, cudaMemcpyHostToDevice,
                                      select(device)),
                      "copy a step's inputs");
            });
    }

    cudaStream_t select(const Device& device) {
        select_gpu(device.index);
        return lanes_.at(&device).stream.get();
    }

    void run_with_ggml(const Segment& segment) {
        const Device& device = *segment.device;
        if (!device.is_cpu()) check(cudaStreamSynchronize(select(device)), "copy a step's inputs");
        const auto start = std::chrono::steady_clock::now();
        check_step(ggml_backend_graph_compute(backends_[index_of(backends_, device)].handle.get(),
                                              segment.graph));
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        if (profile_) measured_[builder_->nodes()[segment.first].phase].seconds += elapsed.count();
    }

    // A capture pays only over many runs of short kernels, which is to say in decode. A profile
    // needs it at once, or it would time the host's launching.
    cudaStream_t launch(Leg& leg) {
        const cudaStream_t stream = select(*leg.segment.device);
        const bool repeats = n_runs_ > 0 && repeats_;
        if (!leg.captured && leg.capturable && (repeats || profile_)) {
            leg.captured = capture(stream, [&] { enqueue(leg, stream); });
        }
        if (leg.captured) {
            check(cudaGraphLaunch(leg.captured.get(), stream), "launch a step");
        } else {
            enqueue(leg, stream);
        }
        return stream;
    }

    void run_on_stream(Leg& leg) {
        check(cudaStreamSynchronize(launch(leg)), "run a step");
        if (profile_) read_stamps(leg);
    }

    // Whether a leg may still run during the next, which is the CPU's. Those before and after must
    // be on its stream.
    bool runs_beside_cpu(size_t i) const {
        if (profile_ || i + 2 >= legs_.size() || legs_[i].uses_ram) return false;
        const auto is_on_stream = [&](const Leg& leg) {
            return !leg.segment.graph && leg.segment.device == legs_[i].segment.device;
        };
        return is_on_stream(legs_[i - 1]) && is_on_stream(legs_[i]) &&
               legs_[i + 1].segment.device->is_cpu() && is_on_stream(legs_[i + 2]);
    }

    // Waits for the first alone.
    void run_ahead(Leg& first, Leg& second) {
        const cudaEvent_t sent = lanes_.at(first.segment.device).sent.get();
        check(cudaEventRecord(sent, launch(first)), "order a step");
        launch(second);
        check(cudaEventSynchronize(sent), "run a step");
    }

    void enqueue(Leg& leg, cudaStream_t stream) {
        leg.phases.clear();
        for (size_t i = 0; i < leg.nodes.size();) {
            const size_t count = enqueue_program(leg, i, stream);
            if (count == 0) enqueue_alone(leg, *leg.nodes[i++], stream);
            i += count;
        }
        if (profile_) stamp(next_stamp(leg), stream);
    }

    // Returns how many nodes from `first` on have become one kernel.
    size_t enqueue_program(Leg& leg, size_t first, cudaStream_t stream) {
        const Lane& lane = lanes_.at(leg.segment.device);
        if (!lane.exchange || !leg.capturable || builder_->step().n_rows > kProgramTokens) return 0;
        std::vector<ProgramOp> ops;
        for (size_t i = first; i < leg.nodes.size() && leg.nodes[i]->describe; ++i)
            ops.push_back(std::any_cast<ProgramOp>(leg.nodes[i]->describe(leg.nodes[i]->tensor)));
        const size_t count =
            launch_program(ops, leg.n_spare, *lane.exchange, next_stamp(leg), stream);
        for (size_t i = first; i < first + count; ++i) leg.phases.push_back(leg.nodes[i]->phase);
        count_launches(*leg.nodes[first], count > 0);
        return count;
    }

    void enqueue_alone(Leg& leg, const Builder::Node& node, cudaStream_t stream) {
        if (leg.phases.empty() || leg.phases.back() != node.phase) {
            if (profile_) stamp(next_stamp(leg), stream);
            leg.phases.push_back(node.phase);
        }
        const uint64_t launched = launch_count();
        enqueue(node, lanes_.at(leg.segment.device), stream);
        count_launches(node, node.kind == Kind::kernel ? int(launch_count() - launched) : 1);
    }

    uint64_t* next_stamp(const Leg& leg) const {
        if (!profile_) return nullptr;
        return reinterpret_cast<uint64_t*>(stamps_.at(leg.segment.device).base()) +
               leg.phases.size();
    }

    void count_launches(const Builder::Node& node, int count) {
        if (n_runs_ == 0) measured_[node.phase].launches += count;
    }

    void enqueue(const Builder::Node& node, Lane& lane, cudaStream_t stream) {
        Tensor out = node.tensor;
        if (node.kind == Kind::kernel) {
            node.kernel({out, node.workspace, 0, 1, stream});
            for (Tensor source : out->src) {
                if (builder_->if_uploaded(source))
                    lane.uploader->release(row<char>(source), stream);
            }
        } else if (node.kind == Kind::upload) {
            lane.uploader->send_next(stream);
        } else {
            const Tensor in = out->src[0],
                         in_ram = ggml_backend_buffer_is_host(in->buffer) ? in : out;
            copy_rows(in, out->src[1], out, is_pinned(in_ram), stream);
        }
    }

    void read_stamps(const Leg& leg) {
        std::vector<uint64_t> times(leg.phases.size() + 1);
        check(cudaMemcpy(times.data(), stamps_.at(leg.segment.device).base(),
                         times.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost),
              "read a profile");
        for (size_t i = 0; i < leg.phases.size(); ++i)
            measured_[leg.phases[i]].seconds += 1e-9 * double(times[i + 1] - times[i]);
    }

    const Backends& backends_;
    Lanes& lanes_;
    GraphMemory& memory_;
    const Builder* builder_;
    const bool profile_, repeats_;
    std::map<const Device*, std::vector<const Builder::Node*>> uploads_;  // of a step, in order
    std::map<const Device*, Buffer> stamps_;
    std::vector<Leg> legs_;
    int64_t n_runs_ = 0;
};

class LaneRunner final : public Runner {
public:
    explicit LaneRunner(const Backends& backends) : backends_(backends) {
        for (size_t i = 0; i + 1 < backends.size(); ++i) {
            select_gpu(backends[i].device->index);
            Lane& lane = lanes_[backends[i].device];
            lane.stream = make_stream(), lane.sent = make_event();
            if (runs_programs()) lane.exchange.emplace();
        }
    }

    std::unique_ptr<Plan> plan(GraphMemory& memory, Builder& builder, bool profile,
                               bool repeats) override {
        return std::make_unique<CudaPlan>(backends_, lanes_, memory, builder, profile, repeats);
    }

private:
    const Backends& backends_;
    Lanes lanes_;
};

}  // namespace

// Asking for attributes creates no context, so listing devices takes none of their memory.
bool has_kernels_for(int ordinal) {
    int major = 0;
    return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal) ==
               cudaSuccess &&
           major >= 8;
}

std::unique_ptr<Runner> make_runner(const Backends& backends) {
    for (size_t i = 0; i + 1 < backends.size(); ++i) {
        select_gpu(backends[i].device->index);
        if (compiled_architecture() > 0) continue;
        throw Error(QN_DEVICE_ERROR, "This build has no kernels for ", backends[i].device->name,
                    ". Reinstall it on this machine, or with that GPU among CUDAARCHS, or use "
                    "kernels=\"portable\".");
    }
    return std::make_unique<LaneRunner>(backends);
}

}  // namespace qn::cuda
