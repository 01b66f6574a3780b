// The sequences of one model, and the steps that advance them.
#pragma once

#include <map>
#include <unordered_map>

#include "runtime/passes.h"

namespace qn {

class Context {
public:
    // The model and its cache must outlive the context.
    Context(const Model& model, ExpertCache& experts, int n_threads, MemoryLimits limits);

    qn_sequence open(qn_kv_type type_k, qn_kv_type type_v);
    qn_sequence fork(qn_sequence source, bool is_parked);
    void close(qn_sequence id) { sequences_.erase(id); }

    // As it is, and with its pending commit applied.
    Sequence& find(qn_sequence id) const;
    Sequence& settled(qn_sequence id);

    // Copies a part to `data`, or from there.
    void transfer(qn_sequence id, qn_part part, int first, int count, const DeviceBytes& data,
                  bool is_write);

    qn_usage usage() const { return {memory_.devices.used_bytes(), memory_.ram.used_bytes()}; }
    qn_usage usage(const qn_sequence* ids, size_t count) const;

    struct SpanRequest {
        const qn_span& span;
        Sampler* sampler;
        qn_span_result& result;
    };
    void eval(const std::vector<SpanRequest>& spans, const int32_t* tokens);
    void predict(qn_sequence id, int32_t token);
    Logits& logits() { return passes_.logits(); }

    void inspect(qn_inspect_mode mode) { passes_.inspect(mode); }
    std::string report() const;
    void read_trace(const std::string& name, float* data, size_t count) const;

private:
    const Layout& layout_for(qn_kv_type type_k, qn_kv_type type_v);
    std::vector<Member> checked_members(const std::vector<SpanRequest>& spans,
                                        const int32_t* tokens) const;
    void add_predictions(const std::vector<SpanRequest>& spans, std::vector<Member>& members);
    void sample(const SpanRequest& request, const Member& member);
    qn_sequence adopt(std::unique_ptr<Sequence> sequence);

    const Model& model_;
    ExpertCache& experts_;
    Engine engine_;
    Memory memory_;
    std::map<std::pair<qn_kv_type, qn_kv_type>, Layout> layouts_;
    Passes passes_;
    std::unordered_map<qn_sequence, std::unique_ptr<Sequence>> sequences_;
    qn_sequence n_opened_ = 0;
};

}  // namespace qn
