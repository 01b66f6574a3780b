// Contexts, their sequences and their steps.

#include "api/handles.h"

using namespace qn;

namespace {

template <class Body>
qn_status in_context(qn_context* c, const Body& body) {
    return guarded(*c->loaded, [&] { body(c->context); });
}

}  // namespace

qn_status qn_context_open(const qn_model* model, int32_t n_threads, uint64_t pool_bytes,
                          uint64_t ram_bytes, qn_context** context) {
    std::unique_ptr<qn_context> opened;
    const qn_status status = guarded(*model->loaded, [&] {
        opened =
            std::make_unique<qn_context>(*model, n_threads, MemoryLimits{pool_bytes, ram_bytes});
    });
    if (status == QN_OK) *context = opened.release();
    return status;
}

void qn_context_close(qn_context* context) { delete context; }

qn_status qn_context_usage(qn_context* c, const qn_sequence* sequences, size_t count,
                           qn_usage* usage) {
    return guarded(
        [&] { *usage = sequences ? c->context.usage(sequences, count) : c->context.usage(); });
}

// ---- Sequences ----

qn_status qn_sequence_open(qn_context* c, qn_kv_type type_k, qn_kv_type type_v,
                           qn_sequence* sequence) {
    return in_context(c, [&](Context& context) { *sequence = context.open(type_k, type_v); });
}

qn_status qn_sequence_fork(qn_context* c, qn_sequence source, bool parked, qn_sequence* sequence) {
    return in_context(c, [&](Context& context) { *sequence = context.fork(source, parked); });
}

void qn_sequence_close(qn_context* c, qn_sequence sequence) { c->context.close(sequence); }

qn_status qn_sequence_length(qn_context* c, qn_sequence sequence, int32_t* length) {
    return guarded([&] { *length = c->context.find(sequence).length(); });
}

qn_status qn_sequence_reserve(qn_context* c, qn_sequence sequence, int32_t n_tokens) {
    return in_context(c, [&](Context& context) { context.settled(sequence).reserve(n_tokens); });
}

qn_status qn_sequence_park(qn_context* c, qn_sequence sequence) {
    return in_context(c, [&](Context& context) { context.settled(sequence).park(); });
}

qn_status qn_sequence_part_bytes(qn_context* c, qn_sequence sequence, qn_part part, size_t* size) {
    return guarded([&] { *size = c->context.find(sequence).layout().bytes_of(part); });
}

qn_status qn_sequence_read(qn_context* c, qn_sequence sequence, qn_part part, int32_t first,
                           int32_t count, void* data, size_t size) {
    return in_context(c, [&](Context& context) {
        context.transfer(sequence, part, first, count, in_ram(data, size), /*is_write=*/false);
    });
}

qn_status qn_sequence_resize(qn_context* c, qn_sequence sequence, int32_t length) {
    return in_context(c, [&](Context& context) { context.settled(sequence).resize(length); });
}

qn_status qn_sequence_write(qn_context* c, qn_sequence sequence, qn_part part, int32_t first,
                            int32_t count, const void* data, size_t size) {
    return in_context(c, [&](Context& context) {
        context.transfer(sequence, part, first, count, in_ram(data, size), /*is_write=*/true);
    });
}

// ---- Steps ----

qn_status qn_eval(qn_context* c, const qn_span* spans, size_t n_spans, const int32_t* tokens,
                  qn_span_result* results) {
    return in_context(c, [&](Context& context) {
        std::vector<Context::SpanRequest> requests;
        for (size_t i = 0; i < n_spans; ++i)
            requests.push_back(
                {spans[i], spans[i].sampler ? &spans[i].sampler->sampler : nullptr, results[i]});
        context.eval(requests, tokens);
    });
}

qn_status qn_sequence_keep(qn_context* c, qn_sequence sequence, int32_t n_tokens) {
    return guarded([&] { c->context.find(sequence).keep(n_tokens); });
}

qn_status qn_predict(qn_context* c, qn_sequence sequence, int32_t token) {
    return in_context(c, [&](Context& context) { context.predict(sequence, token); });
}

qn_status qn_logits(qn_context* c, int32_t first_row, float* logits, size_t count) {
    return in_context(c,
                      [&](Context& context) { context.logits().read(first_row, logits, count); });
}

qn_status qn_logits_row(qn_context* c, int32_t row, const float** logits) {
    return in_context(c, [&](Context& context) { *logits = context.logits().row(row); });
}

// ---- Looking inside ----

qn_status qn_inspect(qn_context* c, qn_inspect_mode mode) {
    return guarded([&] { c->context.inspect(mode); });
}

qn_status qn_report(qn_context* c, const char** json) {
    return guarded([&] { *json = (c->report = c->context.report()).c_str(); });
}

qn_status qn_trace_read(qn_context* c, const char* name, float* data, size_t count) {
    return in_context(c, [&](Context& context) { context.read_trace(name, data, count); });
}
