// Sampling.

#include "api/handles.h"

using namespace qn;

qn_status qn_sampler_open(const qn_sampler_options* options, qn_sampler** sampler) {
    return guarded([&] { *sampler = new qn_sampler{Sampler(*options)}; });
}

void qn_sampler_close(qn_sampler* sampler) { delete sampler; }

int32_t qn_sampler_candidates(const qn_sampler* s) { return s->sampler.n_candidates(); }

qn_status qn_sampler_accept(qn_sampler* s, const int32_t* tokens, size_t count) {
    return guarded([&] {
        for (size_t i = 0; i < count; ++i) s->sampler.accept(tokens[i]);
    });
}

qn_status qn_sampler_mask(qn_sampler* s, const uint32_t* words, size_t count) {
    return guarded([&] { s->sampler.set_mask(words, count); });
}

qn_status qn_sample(qn_sampler* s, qn_context* c, int32_t row, int32_t* token) {
    return guarded(*c->loaded, [&] { *token = s->sampler.sample(c->context.logits(), row); });
}

size_t qn_sampler_logprobs(qn_sampler* s, qn_token_value* values) {
    return s->sampler.take_logprobs(values);
}
