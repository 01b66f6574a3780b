#include "runtime/logits.h"

#include <algorithm>

namespace qn {

Logits::Nodes Logits::add_nodes(Ops& ops, Tensor logits, int n_candidates) {
    if (!logits) return {};
    require(n_candidates <= Candidates::kMaxCount, "A step finds up to ", Candidates::kMaxCount,
            " candidates, not ", n_candidates, '.');
    if (n_candidates <= 0) return {logits->ne[1] == 1 ? ops.deliver(logits) : keep(logits)};
    const int count = std::min(n_candidates, int(logits->ne[0]));
    Tensor summary = ops.candidates({logits, &requests_, count});
    // The bins of many rows, which few samplers need, would take longer than a call.
    constexpr int kFewRows = kShortSpan;
    if (summary) summary = logits->ne[1] <= kFewRows ? ops.deliver(summary) : keep(summary);
    return {keep(logits), summary, count};
}

void Logits::begin(const Nodes& nodes, int n_rows, std::vector<DrawRequest> requests) {
    nodes_ = nodes;
    n_rows_ = nodes.logits ? n_rows : 0;
    requests_ = std::move(requests);
    requests_.resize(nodes.logits ? nodes.logits->ne[1] : 0);
    has_row_.assign(n_rows_, false);
    has_summary_ = false;
}

void Logits::check_row(int index) const {
    require(n_rows_ > 0, "The last step kept no logits.");
    require(index >= 0 && index < n_rows_, "The last step has no row ", index, '.');
}

char* Logits::room(Buffer& buffer, size_t bytes) const {
    buffer.reserve(cpu_device(), staging_type(device_), bytes, "a step's logits");
    return buffer.base();
}

void Logits::fetch_rows(int first, int count, float* to) const {
    const size_t bytes = n_vocab() * sizeof(float), stride = nodes_.logits->nb[1];
    if (count == 1 || stride == bytes) {
        ggml_backend_tensor_get(nodes_.logits, to, first * stride, count * bytes);
    } else {
        ggml_backend_tensor_get_2d(nodes_.logits, to, first * stride, bytes, count, stride, bytes);
    }
}

void Logits::read(int first_row, float* logits, size_t count) const {
    check_row(first_row);
    const size_t n_rows = count / n_vocab();
    require(count % n_vocab() == 0 && n_rows <= size_t(n_rows_ - first_row), "The last step has ",
            n_rows_, " rows of ", n_vocab(), " logits, so ", count, " cannot be read from row ",
            first_row, '.');
    fetch_rows(first_row, int(n_rows), logits);
}

// Beside a summary a row is the exception. Without one, all will be needed, and come in one copy.
const float* Logits::row(int index) {
    check_row(index);
    if (ggml_backend_buffer_is_host(nodes_.logits->buffer)) return qn::row(nodes_.logits, index);
    const size_t width = n_vocab();
    auto* const rows = reinterpret_cast<float*>(room(rows_, n_rows_ * width * sizeof(float)));
    if (!has_row_[index]) {
        const int first = nodes_.summary ? index : 0, count = nodes_.summary ? 1 : n_rows_;
        fetch_rows(first, count, rows + first * width);
        std::fill_n(has_row_.begin() + first, count, true);
    }
    return rows + index * width;
}

std::optional<Summary> Logits::summary(int index) {
    check_row(index);
    if (!nodes_.summary) return std::nullopt;
    const SummaryLayout layout{int(requests_.size()), nodes_.n_candidates};
    char* const data = room(summary_, layout.size());
    if (!has_summary_) {
        int n_binned = n_rows_;
        while (n_binned > 0 && requests_[n_binned - 1].coldness == 0) --n_binned;
        ggml_backend_tensor_get(nodes_.summary, data, 0, layout.bins(n_binned));
        has_summary_ = true;
    }
    return Summary::of_row(data, layout, index, n_vocab(), requests_[index]);
}

float Logits::at(int index, int32_t token) const {
    check_row(index);
    float logit;
    const size_t offset = index * nodes_.logits->nb[1] + token * sizeof logit;
    ggml_backend_tensor_get(nodes_.logits, &logit, offset, sizeof logit);
    return logit;
}

}  // namespace qn
