// A loaded model. Nothing in it changes afterwards, so any number of threads may share it.
#pragma once

#include <unordered_map>
#include <vector>

#include "model/dialects.h"
#include "model/file_watch.h"
#include "model/narrow_routers.h"
#include "model/weight_memory.h"

namespace qn {

// Whether a GPU can multiply a layer's experts from a cache.
using CanCache = bool (*)(const Device&, const ExpertWeights&);

// Throws if the caller cancels the load.
void report_progress(const qn_model_options& options, uint64_t done, uint64_t total);

class Model {
public:
    // The files must outlive the model. `draft` is a separate prediction block's, or null.
    Model(const GgufFile& file, const GgufFile* draft, const qn_model_options& options,
          CanCache can_cache);

    const Config& config() const { return config_; }
    const Weights& weights() const { return blueprint_.weights; }
    const Placement& placement() const { return placement_; }
    qn_kernels kernels() const { return kernels_; }
    int n_vocab() const { return int(weights().embedding->ne[1]); }

    // The GPUs that hold layers, in order, and last the CPU.
    std::vector<const Device*> devices() const;
    const Device& device_of(Tensor weight) const { return *weight_devices_.at(weight); }

    void check_token(int32_t token) const;

    // Writes float32 [n_embd, count].
    void embed(const int32_t* tokens, int count, float* out, int n_threads) const;
    // The same from the prediction block's embeddings.
    void embed_for_prediction(const int32_t* tokens, int count, float* out, int n_threads) const;

    // What one token reads.
    struct Reads {
        uint64_t weights = 0, experts = 0;  // the routed experts are among the weights
        uint64_t all_experts = 0;           // of the trunk, which it chooses from
        uint64_t draft = 0;                 // the prediction block, with its head
    };
    Reads bytes_per_token() const;
    uint64_t state_bytes() const;
    qn_fingerprints fingerprints() const { return fingerprinter_.get(); }

    // Throws if the weights are lost, and from then on always. Whatever was computed before a call
    // that returns is sound.
    void check_weights() const;

private:
    void check_servers() const;

    Config config_;
    Blueprint blueprint_;
    qn_kernels kernels_;
    std::vector<Device> chosen_;
    Placement placement_;
    Fingerprinter fingerprinter_;
    WeightMemory memory_;
    NarrowRouters narrow_routers_;
    FileWatch watch_;
    std::unordered_map<Tensor, const Device*> weight_devices_;
};

}  // namespace qn
