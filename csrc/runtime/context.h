// Some sequences of one model, and the steps that advance them.
#pragma once

#include <optional>
#include <tuple>

#include "runtime/engine.h"
#include "runtime/logits.h"
#include "state/memory.h"

namespace qn {

class Context {
public:
    // `model` must outlive the context.
    Context(const Model& model, const qn_context_options& options);

    void eval(const qn_step& step);

    // The last step's results.
    Logits& logits() { return logits_; }

    int length(int slot) const {
        return slot >= 0 && slot < options_.n_slots ? lengths_[slot] : -1;
    }
    void reset(int slot);
    void copy(int from, int to);
    void read_state(int slot, void* data, size_t size);
    void write_state(int slot, int length, const void* data, size_t size);
    size_t kv_bytes_per_token() const { return Memory::size_of(memory_.kv_spans(0, 0, 1)); }
    void read_kv(int slot, int first, int count, void* data, size_t size);
    void write_kv(int slot, int first, int count, const void* data, size_t size);

    void inspect(qn_inspect_mode mode) { mode_ = mode; }
    std::string report() const;
    void read_trace(const std::string& name, float* data, size_t count) const;

private:
    // What tells one step's graph from another's.
    using Key = std::tuple<int, int, int, int, qn_logits_mode, int, qn_inspect_mode>;

    void check(const qn_step& step) const;
    void clear_failed_slots();
    void check_slot(int slot) const;
    std::vector<Memory::Span> state_spans(int slot, size_t size) const;
    std::vector<Memory::Span> kv_spans(int slot, int first, int count, size_t size) const;
    void build(const qn_step& step, const Batch& batch);

    const Model& model_;
    const qn_context_options options_;
    Memory memory_;
    Engine engine_;
    std::vector<int> lengths_;
    bool stale_ = false;  // empty slots may hold the state of a failed step
    qn_inspect_mode mode_ = QN_INSPECT_OFF;

    std::optional<Key> key_;
    const int32_t* tokens_ = nullptr;
    std::vector<int32_t> positions_;
    Logits::Nodes results_;
    Logits logits_;
};

}  // namespace qn
