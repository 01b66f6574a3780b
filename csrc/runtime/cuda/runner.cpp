#include "runtime/cuda/runner.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "base/log.h"
#include "ops/cuda/program/program.h"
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
    Buffer stamps;
    std::optional<Exchange> exchange;  // if the GPU runs programs
    std::vector<Upload> uploads;       // of a step, in order
    std::optional<UploadLink> link;
    std::optional<Uploader> uploader;  // during a step
};

// A segment, and what running it has taught us.
struct Stage {
    Segment segment;
    std::vector<const Builder::Node*> nodes{};  // but for views
    bool capturable = true;                     // uploads need the host each time
    GraphExec captured{};
    std::vector<int> phases{};  // that end at its second, third, ... stamp
};

class Runner final : public Executor {
public:
    Runner(const Backends& backends, int n_threads) : backends_(backends), n_threads_(n_threads) {
        for (size_t i = 0; i + 1 < backends.size(); ++i) {
            select_gpu(backends[i].device->index);
            Lane& lane = lanes_[backends[i].device];
            lane.stream = make_stream();
            if (runs_programs()) lane.exchange.emplace();
        }
    }

    void load(Builder& builder, bool profile) override {
        stages_.clear();
        builder_ = &builder;
        profile_ = profile;
        n_runs_ = 0;
        allocate();
        list_uploads();
        measured_.assign(builder.phases().size(), {});
        for (Segment& segment : cut_into_segments(builder, profile)) {
            Stage& stage = stages_.emplace_back(Stage{std::move(segment)});
            for (size_t i = stage.segment.first; i < stage.segment.end; ++i) {
                const Builder::Node& node = builder.nodes()[i];
                if (node.kind == Kind::view) continue;
                stage.nodes.push_back(&node);
                stage.capturable &= node.kind != Kind::upload;
                count_launches(node, stage.segment.graph != nullptr);
            }
        }
    }

    void run(const int32_t* positions) override {
        write_inputs(positions);
        for (Measured& measured : measured_) measured.seconds = 0;
        for (auto& [device, lane] : lanes_) {
            if (!lane.uploads.empty()) lane.uploader.emplace(*lane.link, lane.uploads);
        }
        try {
            for (Stage& stage : stages_)
                stage.segment.graph ? run_with_ggml(stage.segment) : run_on_stream(stage);
        } catch (...) {
            end_uploads();
            throw;
        }
        end_uploads();
        ++n_runs_;
    }

    size_t bytes_on(const Device& device) const override {
        return allocator_ ? ggml_gallocr_get_buffer_size(allocator_.get(),
                                                         int(index_of(backends_, device)))
                          : 0;
    }

private:
    // The CPU's results are page-locked, so that copies to and from them can be captured.
    ggml_backend_buffer_type_t pinned_type() const {
        return staging_type(*backends_.front().device);
    }

    void allocate() {
        if (!allocator_) {
            std::vector<ggml_backend_buffer_type_t> types;
            for (const Backend& backend : backends_) types.push_back(backend.device->buffer_type());
            types.back() = pinned_type();
            allocator_.reset(ggml_gallocr_new_n(types.data(), int(types.size())));
        }
        std::vector<int> buffers;
        for (const Builder::Node& node : builder_->nodes()) {
            buffers.push_back(int(index_of(backends_, builder_->device_of(node.tensor))));
        }
        take_library_errors();
        if (!ggml_gallocr_reserve_n(allocator_.get(), builder_->graph(), buffers.data(), nullptr) ||
            !ggml_gallocr_alloc_graph(allocator_.get(), builder_->graph())) {
            allocator_.reset();
            throw step_too_large(builder_->batch());
        }

        size_t input_bytes = 0;
        for (const Builder::Input& input : builder_->inputs()) input_bytes += staged_size(input);
        inputs_.reserve(cpu_device(), pinned_type(), input_bytes, "a step's inputs");
        const size_t stamp_bytes = profile_ ? (builder_->nodes().size() + 1) * sizeof(uint64_t) : 0;
        for (auto& [device, lane] : lanes_)
            lane.stamps.reserve(*device, device->buffer_type(), stamp_bytes, "a profile");
    }

    void list_uploads() {
        for (auto& [device, lane] : lanes_) lane.uploads.clear();
        for (const Builder::Node& node : builder_->nodes()) {
            if (node.kind != Kind::upload) continue;
            const Device& device = *builder_->phase_of(node).device;
            Lane& lane = lanes_.at(&device);
            select(device);
            if (!lane.link) lane.link.emplace(device, n_threads_);
            lane.uploads.push_back({node.weights, row<char>(node.tensor)});
        }
    }

    void end_uploads() {
        for (auto& [device, lane] : lanes_) lane.uploader.reset();
    }

    static size_t staged_size(const Builder::Input& input) {
        return input.device->is_cpu() ? 0 : round_up<size_t>(ggml_nbytes(input.tensor), 256);
    }

    void write_inputs(const int32_t* positions) {
        size_t offset = 0;
        for (const Builder::Input& input : builder_->inputs()) {
            if (input.device->is_cpu()) {
                input.fill(positions, input.tensor->data);
                continue;
            }
            char* staged = inputs_.base() + offset;
            offset += staged_size(input);
            input.fill(positions, staged);
            check(cudaMemcpyAsync(input.tensor->data, staged, ggml_nbytes(input.tensor),
                                  cudaMemcpyHostToDevice, select(*input.device)),
                  "copy a step's inputs");
        }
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
    void run_on_stream(Stage& stage) {
        const cudaStream_t stream = select(*stage.segment.device);
        const bool repeats = n_runs_ > 0 && builder_->batch().n_tokens == 1;
        if (!stage.captured && stage.capturable && (repeats || profile_)) {
            stage.captured = capture(stream, [&] { enqueue(stage, stream); });
        }
        if (stage.captured) {
            check(cudaGraphLaunch(stage.captured.get(), stream), "launch a step");
        } else {
            enqueue(stage, stream);
        }
        check(cudaStreamSynchronize(stream), "run a step");
        if (profile_) read_stamps(stage);
    }

    void enqueue(Stage& stage, cudaStream_t stream) {
        stage.phases.clear();
        for (size_t i = 0; i < stage.nodes.size();) {
            const size_t count = enqueue_program(stage, i, stream);
            if (count == 0) enqueue_alone(stage, *stage.nodes[i++], stream);
            i += count;
        }
        if (profile_) stamp(next_stamp(stage), stream);
    }

    // Returns how many nodes from `first` on have become one kernel.
    size_t enqueue_program(Stage& stage, size_t first, cudaStream_t stream) {
        const Lane& lane = lanes_.at(stage.segment.device);
        if (!lane.exchange || !stage.capturable || builder_->batch().size() > 1) return 0;
        std::vector<ProgramOp> ops;
        for (size_t i = first; i < stage.nodes.size() && stage.nodes[i]->as_program_op; ++i)
            stage.nodes[i]->as_program_op(stage.nodes[i]->tensor, ops.emplace_back());
        const size_t count = launch_program(ops, *lane.exchange, next_stamp(stage), stream);
        for (size_t i = first; i < first + count; ++i)
            stage.phases.push_back(stage.nodes[i]->phase);
        count_launches(*stage.nodes[first], count > 0);
        return count;
    }

    void enqueue_alone(Stage& stage, const Builder::Node& node, cudaStream_t stream) {
        if (stage.phases.empty() || stage.phases.back() != node.phase) {
            if (profile_) stamp(next_stamp(stage), stream);
            stage.phases.push_back(node.phase);
        }
        const uint64_t launched = launch_count();
        enqueue(node, lanes_.at(stage.segment.device), stream);
        count_launches(node, node.kind == Kind::kernel ? int(launch_count() - launched) : 1);
    }

    uint64_t* next_stamp(const Stage& stage) const {
        const Buffer& stamps = lanes_.at(stage.segment.device).stamps;
        return profile_ ? reinterpret_cast<uint64_t*>(stamps.base()) + stage.phases.size()
                        : nullptr;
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
            // ggml falls back to ordinary memory when it cannot lock any.
            const bool pinned =
                ggml_backend_buffer_get_type(in_ram->buffer) != ggml_backend_cpu_buffer_type();
            copy_rows(in, out, pinned, stream);
        }
    }

    void read_stamps(const Stage& stage) {
        std::vector<uint64_t> times(stage.phases.size() + 1);
        check(cudaMemcpy(times.data(), lanes_.at(stage.segment.device).stamps.base(),
                         times.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost),
              "read a profile");
        for (size_t i = 0; i < stage.phases.size(); ++i)
            measured_[stage.phases[i]].seconds += 1e-9 * double(times[i + 1] - times[i]);
    }

    const Backends& backends_;
    int n_threads_;
    std::map<const Device*, Lane> lanes_;
    ggml_gallocr_ptr allocator_;
    Buffer inputs_;

    const Builder* builder_ = nullptr;
    bool profile_ = false;
    std::vector<Stage> stages_;
    int64_t n_runs_ = 0;
};

}  // namespace

// Asking for attributes creates no context, so listing devices takes none of their memory.
bool has_kernels_for(int ordinal) {
    int major = 0;
    return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal) ==
               cudaSuccess &&
           major >= 8;
}

std::unique_ptr<Executor> make_runner(const Backends& backends, int n_threads) {
    for (size_t i = 0; i + 1 < backends.size(); ++i) {
        select_gpu(backends[i].device->index);
        if (compiled_architecture() > 0) continue;
        throw Error(QN_DEVICE_ERROR, "This build has no kernels for ", backends[i].device->name,
                    ". Reinstall it on this machine, or with that GPU among CUDAARCHS, or use "
                    "kernels=\"portable\".");
    }
    return std::make_unique<Runner>(backends, n_threads);
}

}  // namespace qn::cuda
