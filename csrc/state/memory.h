// The recurrent states and KV caches of a context's slots, each on its layer's device.
#pragma once

#include <vector>

#include "base/buffer.h"
#include "model/model.h"
#include "state/layer_state.h"

namespace qn {

class Memory {
public:
    Memory(const Model& model, const qn_context_options& options);

    // Views, made in `ctx`, of one layer's state in adjacent slots.
    DeltaState delta_state(ggml_context* ctx, int layer, int first_slot, int n_seqs) const;
    KvCache kv_cache(ggml_context* ctx, int layer, int first_slot, int n_seqs) const;

    void reset(int slot);
    void copy(int from, int to, int n_tokens);

    // Runs of bytes on the devices, in the order in which a checkpoint or a saved cache holds them.
    struct Span {
        Tensor tensor;
        size_t offset, size;
    };
    std::vector<Span> state_spans(int slot) const;
    std::vector<Span> kv_spans(int slot, int first, int count) const;

    static size_t size_of(const std::vector<Span>& spans);
    void read(const std::vector<Span>& spans, char* data);
    void write(const std::vector<Span>& spans, const char* data);

    size_t bytes_on(const Device& device) const;

private:
    // Conv and recurrent state, or keys and values. The last dimension is the slot.
    struct LayerMemory {
        bool is_delta;
        Tensor parts[2];
        const Device* device;
        Buffer buffer;
    };

    // Calls copy(piece, its offset among the spans, room to pass it through or null) for each.
    template <class Copy>
    void copy_pieces(const std::vector<Span>& spans, const Copy& copy);

    int n_copiers_;
    const Device* gpu_ = nullptr;  // any of those that hold a layer
    Buffer staging_;               // a piece for each copier
    ggml_context_ptr ctx_;
    std::vector<LayerMemory> layers_;
};

}  // namespace qn
