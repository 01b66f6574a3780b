// What the C interface's handles hold, and the guard that keeps exceptions from crossing it.
#pragma once

#include <memory>
#include <optional>

#include "model/model.h"
#include "runtime/context.h"
#include "sampling/sampler.h"
#include "text/tokenizer.h"

namespace qn {

struct LoadedModel {
    LoadedModel(const char* path, const qn_model_options& options);

    GgufFile file;
    std::unique_ptr<GgufFile> draft_file;
    Model model;
    mutable ExpertCache experts;
    qn_context_options room;
    std::optional<Tokenizer> tokenizer;
    std::string device_names;
    std::map<std::string, std::string> metadata;
};

// Turns the exception in flight into a status and this thread's last error.
qn_status translate_exception() noexcept;

template <class Body>
qn_status guarded(const Body& body) noexcept {
    try {
        body();
        return QN_OK;
    } catch (...) {
        return translate_exception();
    }
}

// When a file is overwritten or a server is lost, `body` still runs to its end, on nonsense. The
// loss that `check` then throws replaces its result, or whatever error the nonsense caused.
template <class Body, class Check>
qn_status guarded_then(const Body& body, const Check& check) noexcept {
    const qn_status status = guarded(body), loss = guarded(check);
    return loss != QN_OK ? loss : status;
}

// For every call that computes with a model or moves its state.
template <class Body>
qn_status guarded(const LoadedModel& loaded, const Body& body) noexcept {
    return guarded_then(body, [&] { loaded.model.check_weights(); });
}

}  // namespace qn

struct qn_model {
    std::shared_ptr<const qn::LoadedModel> loaded;
};

struct qn_context {
    qn_context(const qn_model& model, int n_threads, qn::MemoryLimits limits)
        : loaded(model.loaded), context(loaded->model, loaded->experts, n_threads, limits) {}

    std::shared_ptr<const qn::LoadedModel> loaded;
    qn::Context context;
    std::string report;
};

struct qn_sampler {
    qn::Sampler sampler;
};
