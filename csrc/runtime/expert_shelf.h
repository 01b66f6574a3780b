// The part of an expert cache that serves one GPU's layers with experts of one size.
#pragma once

#include <deque>

#include "base/background.h"
#include "base/device_bytes.h"
#include "ops/experts.h"
#include "runtime/expert_policy.h"

namespace qn {

struct ExpertCounts {
    int uses = 0, hits = 0;
};

// Copies experts from RAM, each through page-locked memory of its worker's.
struct Couriers {
    static constexpr int kCount = 3;

    Buffer staging;
    Background threads{kCount};
};

// A slot holds an expert's gate, up and down. Slots lie in chunks, which come and go one at a time.
class ExpertShelf {
public:
    // An expert that a step asks for is there from this many steps later, however soon it arrives.
    static constexpr int kDelay = 3;

    // `layers` are routed experts in RAM. It starts without slots.
    ExpertShelf(const Device& device, const std::vector<Mlp>& layers);

    static size_t slot_bytes_of(const Mlp& routed);

    const Device& device() const { return device_; }
    CachedExperts* find(const Mlp& routed);
    size_t slot_bytes() const { return slot_bytes_; }
    size_t bytes() const { return policy_.n_slots() * slot_bytes_; }
    size_t full_bytes() const { return n_experts() * slot_bytes_; }

    // Adds a chunk of empty slots. Returns false if that would take it beyond `most_bytes`.
    bool grow(size_t most_bytes);
    // Drops the last chunk.
    void shrink();

    // Puts an expert into a slot that is empty. Threads may fill different slots at once.
    int n_slots() const { return policy_.n_slots(); }
    void stock(int slot, char* staging);

    // Adds the uses that the CPU has noted to `counts`, and starts the uploads that they call for.
    void end_step(Couriers& couriers, ExpertCounts& counts);

private:
    struct Layer {
        Mlp routed;
        CachedExperts cached;
    };

    struct Arrival {
        ExpertPolicy::Move move;
        int64_t step;
        std::future<void> done;
    };

    // Its experts are numbered through all layers, which take turns.
    int n_experts() const { return int(layers_.size() * layers_[0].routed.up->ne[2]); }
    int64_t& place_of(int expert);
    DeviceBytes slot(int index) const;
    void copy(int expert, const DeviceBytes& to, char* staging) const;
    void show(const ExpertPolicy::Move& move);
    void finish_uploads_to(int first_slot, int end_slot);

    const Device& device_;
    const size_t slot_bytes_;
    const int chunk_slots_;
    Buffer blank_;
    ggml_context_ptr ctx_;
    std::vector<Layer> layers_;
    std::vector<Buffer> chunks_;
    ExpertPolicy policy_;
    std::deque<Arrival> arrivals_;
    int64_t n_steps_ = 0;
};

}  // namespace qn
