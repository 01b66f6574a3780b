// Contexts.

#include "api/handles.h"

using namespace qn;

qn_status qn_context_open(const qn_model* model, const qn_context_options* options,
                          qn_context** context) {
    std::unique_ptr<qn_context> opened;
    const qn_status status =
        guarded(*model->loaded, [&] { opened = std::make_unique<qn_context>(*model, *options); });
    if (status == QN_OK) *context = opened.release();
    return status;
}

void qn_context_close(qn_context* context) { delete context; }

qn_status qn_eval(qn_context* c, const qn_step* step) {
    return guarded(*c->loaded, [&] { c->context.eval(*step); });
}

qn_status qn_logits(qn_context* c, float* logits, size_t count) {
    return guarded(*c->loaded, [&] { c->context.logits().read(logits, count); });
}

qn_status qn_logits_row(qn_context* c, int32_t row, const float** logits) {
    return guarded(*c->loaded, [&] { *logits = c->context.logits().row(row); });
}

int32_t qn_slot_length(const qn_context* c, int32_t slot) { return c->context.length(slot); }

qn_status qn_slot_reset(qn_context* c, int32_t slot) {
    return guarded(*c->loaded, [&] { c->context.reset(slot); });
}

qn_status qn_slot_copy(qn_context* c, int32_t from, int32_t to) {
    return guarded(*c->loaded, [&] { c->context.copy(from, to); });
}

qn_status qn_state_read(qn_context* c, int32_t slot, void* data, size_t size) {
    return guarded(*c->loaded, [&] { c->context.read_state(slot, data, size); });
}

qn_status qn_state_write(qn_context* c, int32_t slot, int32_t length, const void* data,
                         size_t size) {
    return guarded(*c->loaded, [&] { c->context.write_state(slot, length, data, size); });
}

size_t qn_kv_bytes_per_token(const qn_context* c) { return c->context.kv_bytes_per_token(); }

qn_status qn_kv_read(qn_context* c, int32_t slot, int32_t first, int32_t count, void* data,
                     size_t size) {
    return guarded(*c->loaded, [&] { c->context.read_kv(slot, first, count, data, size); });
}

qn_status qn_kv_write(qn_context* c, int32_t slot, int32_t first, int32_t count, const void* data,
                      size_t size) {
    return guarded(*c->loaded, [&] { c->context.write_kv(slot, first, count, data, size); });
}

qn_status qn_inspect(qn_context* c, qn_inspect_mode mode) {
    return guarded([&] { c->context.inspect(mode); });
}

qn_status qn_report(qn_context* c, const char** json) {
    return guarded([&] { *json = (c->report = c->context.report()).c_str(); });
}

qn_status qn_trace_read(qn_context* c, const char* name, float* data, size_t count) {
    return guarded(*c->loaded, [&] { c->context.read_trace(name, data, count); });
}
