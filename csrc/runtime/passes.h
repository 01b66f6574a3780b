// The three graphs that advance sequences, each built when a step's shape is new.
#pragma once

#include <climits>

#include "runtime/expert_cache.h"
#include "runtime/graph_cache.h"
#include "sampling/sampler.h"

namespace qn {

// A sequence's part in a pass. It must have reserved the room.
struct Member {
    Sequence* sequence;
    std::vector<int32_t> tokens;
    qn_logits_mode logits = QN_LOGITS_LAST;
    bool is_tentative = false;
    const Sampler* sampler = nullptr;  // that will choose from its logits

    // For predict(): how many of the first tokens need logits, how far past the sequence's end the
    // token lies, and the hidden state before it.
    int n_head_rows = INT_MAX;
    int n_ahead = 0;
    std::vector<float> hidden{};

    int first_logits = 0;  // a result: its first row
};

class Passes {
public:
    Passes(const Model& model, ExpertCache& experts, Engine& engine, Pool& pool);

    // Appends the members' tokens. If the device fails, their sequences are emptied.
    void advance(std::vector<Member>& members);

    // Runs the prediction block on one token of each, and replaces their hidden states by its own.
    void predict(std::vector<Member>& members);

    // Applies what is pending in these sequences.
    void commit(const std::vector<Sequence*>& sequences);

    // Whether the engine can run this layout's graphs. It also learns how large they get.
    bool probe(Sequence& sequence);

    Logits& logits() { return logits_; }
    void inspect(qn_inspect_mode mode) { mode_ = mode; }
    const Graph* latest() const { return cache_.latest() ? &cache_.latest()->graph : nullptr; }
    size_t bytes_on(const Device& device) const { return cache_.bytes_on(device); }

private:
    enum class Kind { advance, predict, commit };

    void lay_out(Kind kind, std::vector<Member>& members);
    void describe(Kind kind, Builder& builder, Ops& ops, GraphCache::Entry& entry);
    Tensor embeddings(Builder& builder, bool for_prediction);
    Tensor carried(Builder& builder);
    GraphCache::Key shape(Kind kind) const;
    GraphCache::Key addresses(Kind kind) const;
    size_t max_nodes() const;
    GraphCache::Entry& find_or_build(Kind kind);
    bool free_memory();
    const GraphCache::Entry& run(Kind kind, std::vector<Member>& members);
    const float* fetch_hidden(Tensor hidden, const std::vector<float>& norm);

    const Layout& layout() const { return members_.front()->sequence->layout(); }

    const Model& model_;
    ExpertCache& experts_;
    Engine& engine_;
    Pool& pool_;
    Logits logits_;
    GraphCache cache_;
    qn_inspect_mode mode_ = QN_INSPECT_OFF;
    bool binds_spans_ = true;
    std::vector<float> output_norm_, head_norm_;  // copies, with a prediction block

    // The pass under way, which graphs read as they run.
    Step step_;
    std::vector<Member*> members_;  // in the spans' order
    std::vector<int32_t> tokens_;
    RowList all_rows_, logits_rows_, hidden_rows_;
    std::vector<DrawRequest> draws_;
    int n_candidates_ = 0, n_head_rows_ = 0;
    Buffer hidden_;
};

}  // namespace qn
