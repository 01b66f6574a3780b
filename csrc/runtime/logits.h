// The logits of the last step. From a GPU, they or their summary are fetched when first asked for.
#pragma once

#include <optional>

#include "base/buffer.h"
#include "ops/ops.h"
#include "sampling/summary.h"

namespace qn {

class Logits {
public:
    // Where one graph leaves its results.
    struct Nodes {
        Tensor logits = nullptr, summary = nullptr;
        int n_candidates = 0;
    };

    // `device` computes them.
    explicit Logits(const Device& device) : device_(device) {}

    // Keeps `logits`, which may be null, and has the device summarise them if it can and
    // `n_candidates` is not 0. The graph must not outlive this object.
    Nodes add_nodes(Ops& ops, Tensor logits, int n_candidates);

    // Before a graph runs. Rows from `n_rows` on are padding. A row whose request is missing, or is
    // not the one that its sampler then makes, may have to be fetched whole.
    void begin(const Nodes& nodes, int n_rows, std::vector<DrawRequest> requests = {});

    // Once the graph is gone, or has failed.
    void clear() { begin({}, 0); }

    int n_vocab() const { return int(nodes_.logits->ne[0]); }

    // Copies whole rows, `count` logits in all.
    void read(int first_row, float* logits, size_t count) const;

    // These two point into RAM, until the next step.
    const float* row(int index);
    std::optional<Summary> summary(int index);

    float at(int index, int32_t token) const;

private:
    void check_row(int index) const;
    void fetch_rows(int first, int count, float* to) const;
    char* room(Buffer& buffer, size_t bytes) const;

    const Device& device_;
    Nodes nodes_;
    int n_rows_ = 0;
    std::vector<DrawRequest> requests_;
    Buffer rows_, summary_;
    std::vector<bool> has_row_;
    bool has_summary_ = false;
};

}  // namespace qn
