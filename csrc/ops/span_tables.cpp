#include "ops/span_tables.h"

#include <numeric>

namespace qn {

Tensor positions(Builder& b) {
    return b.once("positions", [&] {
        return b.input(GGML_TYPE_I32, {b.step().n_rows}, [&step = b.step()](void* data) {
            for (const Span& span : step.spans) {
                int32_t* const first = static_cast<int32_t*>(data) + span.first_row;
                std::iota(first, first + span.n_tokens, span.position);
            }
        });
    });
}

Tensor hidden_sources(Builder& b) {
    return b.input(GGML_TYPE_I32, {b.step().n_rows}, [&step = b.step()](void* data) {
        auto* const sources = static_cast<int32_t*>(data);
        const int n_spans = int(step.spans.size());
        std::iota(sources, sources + step.n_rows, n_spans - 1);
        for (int i = 0; i < n_spans; ++i) sources[step.spans[i].first_row] = i;
    });
}

Tensor delta_spans(Builder& b, int group) {
    return b.once(join("spans of ", group), [&] {
        const Shape shape{sizeof(DeltaSpan), int64_t(b.step().spans.size())};
        return b.input(GGML_TYPE_I8, shape, [&step = b.step(), group](void* data) {
            const auto floats = [](const DeviceBytes& x) {
                return reinterpret_cast<float*>(x.data);
            };
            auto* entry = static_cast<DeltaSpan*>(data);
            for (const Span& span : step.spans) {
                *entry++ = {floats(span.sequence->state(group)),
                            span.is_tentative ? floats(span.sequence->record(group)) : nullptr,
                            span.first_row, span.n_tokens};
            }
        });
    });
}

std::vector<int> page_table_offsets(const std::vector<SpanSet>& sets) {
    std::vector<int> offsets{0};
    for (const SpanSet& set : sets)
        offsets.push_back(offsets.back() + set.n_lists() * set.list_size());
    return offsets;
}

Tensor page_table(Builder& b, int group) {
    return b.once(join("pages of ", group), [&] {
        const std::vector<SpanSet> sets = b.step().sets();
        const auto fill = [&step = b.step(), sets, group](void* data) {
            auto* entry = static_cast<char**>(data);
            for (const SpanSet& set : sets) {
                for (int i = set.first_span; i < set.first_span + set.n_spans; ++i) {
                    const Span& span = step.spans[i];
                    const int n_pages = span.n_kv() / kPageTokens;
                    for (int list = 0; list < (set.is_short ? span.n_tokens : 1); ++list) {
                        for (int page = 0; page < set.list_size(); ++page)
                            *entry++ =
                                page < n_pages ? span.sequence->page(group, page).data : nullptr;
                    }
                }
            }
        };
        return b.input(GGML_TYPE_I8, {sizeof(char*), page_table_offsets(sets).back()}, fill);
    });
}

}  // namespace qn
