#include "runtime/context.h"

#include <algorithm>
#include <cstring>

#include "graph/transformer.h"
#include "ops/portable/delta_forms.h"
#include "runtime/report.h"

namespace qn {
namespace {

constexpr int kMaxContext = 1 << 24;
constexpr int kMaxSlots = 1024;
constexpr int kMaxMicroBatch = 1 << 15;

const qn_context_options& checked(const qn_context_options& options) {
    require_count("n_ctx", options.n_ctx, kMaxContext);
    require_count("The number of sequences", options.n_slots, kMaxSlots);
    require_count("n_ubatch", std::min(options.n_ubatch, options.n_ctx), kMaxMicroBatch);
    return options;
}

// ggml aborts when a graph outgrows its room, so this bounds the longest lowering of each op.
size_t max_nodes(const Config& config, const Batch& batch) {
    const size_t layer = 160 + 4 * config.conv_kernel + 2 * config.n_expert_used +
                         portable::max_delta_rule_nodes(batch.n_seqs, batch.n_tokens);
    return (config.n_layer() + 1) * layer;
}

}  // namespace

Context::Context(const Model& model, const qn_context_options& options)
    : model_(model),
      options_(checked(options)),
      memory_(model, options),
      engine_(model.devices(), model.kernels(), options.n_threads,
              [&model](Tensor weight) -> const Device& { return model.device_of(weight); }),
      lengths_(options.n_slots),
      logits_(model.device_of(model.weights().output)) {}

// ---- Steps ----

void Context::check(const qn_step& step) const {
    require(step.n_tokens >= 1 && step.n_seqs >= 1, "There are no tokens to evaluate.");
    require(step.n_tokens <= options_.n_ubatch && (step.n_seqs == 1 || step.n_tokens == 1),
            "A step takes up to n_ubatch tokens of one sequence, or one token each of several.");
    check_slot(step.first_slot);
    require(step.n_seqs <= options_.n_slots - step.first_slot, "There are too few slots for ",
            step.n_seqs, " sequences.");
    for (int slot = step.first_slot; slot < step.first_slot + step.n_seqs; ++slot) {
        if (step.n_tokens <= options_.n_ctx - lengths_[slot]) continue;
        throw Error(QN_CONTEXT_FULL, "The context holds ", lengths_[slot], " of ", options_.n_ctx,
                    " tokens, so ", step.n_tokens, " more do not fit. Use a larger n_ctx.");
    }
    for (int i = 0; i < step.n_seqs * step.n_tokens; ++i) model_.check_token(step.tokens[i]);
}

// After a failure the device may be in no state to be called, so this waits for the slots' next
// use.
void Context::clear_failed_slots() {
    for (int slot = 0; stale_ && slot < options_.n_slots; ++slot) {
        if (lengths_[slot] == 0) memory_.reset(slot);
    }
    stale_ = false;
}

void Context::eval(const qn_step& step) {
    check(step);
    clear_failed_slots();

    int* const lengths = lengths_.data() + step.first_slot;
    positions_.clear();
    for (int seq = 0; seq < step.n_seqs; ++seq) {
        for (int i = 0; i < step.n_tokens; ++i) positions_.push_back(lengths[seq] + i);
    }
    const int longest = *std::max_element(positions_.begin(), positions_.end()) + 1;
    const Batch batch{step.n_seqs, step.n_tokens, round_up(longest, kKvBucket)};
    const Key key{step.first_slot, batch.n_seqs,      batch.n_tokens, batch.n_kv,
                  step.logits,     step.n_candidates, mode_};

    tokens_ = step.tokens;
    if (key != key_) {
        key_.reset();
        logits_.clear();
        build(step, batch);
        key_ = key;
    }
    logits_.begin(results_, results_.logits ? int(results_.logits->ne[1]) : 0);
    try {
        engine_.run(positions_.data());
    } catch (...) {
        // Some layers have advanced and others not.
        key_.reset();
        logits_.clear();
        for (int seq = 0; seq < step.n_seqs; ++seq) lengths[seq] = 0;
        stale_ = true;
        throw;
    }
    for (int seq = 0; seq < step.n_seqs; ++seq) lengths[seq] += step.n_tokens;
}

void Context::build(const qn_step& step, const Batch& batch) {
    engine_.build(batch, max_nodes(model_.config(), batch), mode_, [&](Builder& builder, Ops& ops) {
        builder.begin({"embedding", "copy", model_.placement().layers.front()});
        Tensor x = builder.input(GGML_TYPE_F32, {model_.config().n_embd, batch.size()},
                                 [this, count = batch.size()](const int32_t*, void* data) {
                                     model_.embed(tokens_, count, static_cast<float*>(data),
                                                  options_.n_threads);
                                 });
        const Sequences sequences{memory_, builder.ctx(), step.first_slot, step.n_seqs};
        Tensor logits = transformer(ops, x, model_.weights(), sequences, step.logits);
        results_ = logits_.add_nodes(ops, logits, step.n_candidates);
    });
}

// ---- Results ----

std::string Context::report() const {
    return qn::report(engine_, positions_,
                      [&](const Device& device) { return memory_.bytes_on(device); });
}

void Context::read_trace(const std::string& name, float* data, size_t count) const {
    const auto& traced = engine_.notes().traced;
    require(key_ && traced.count(name), "The last step traced no ", name, '.');
    read_rows(traced.at(name), data, count);
}

// ---- Slots ----

void Context::check_slot(int slot) const {
    require(length(slot) >= 0, "There is no slot ", slot, '.');
}

void Context::reset(int slot) {
    check_slot(slot);
    memory_.reset(slot);
    lengths_[slot] = 0;
}

void Context::copy(int from, int to) {
    check_slot(from);
    check_slot(to);
    if (from != to) memory_.copy(from, to, lengths_[from]);
    lengths_[to] = lengths_[from];
}

std::vector<Memory::Span> Context::state_spans(int slot, size_t size) const {
    check_slot(slot);
    const std::vector<Memory::Span> spans = memory_.state_spans(slot);
    require(size == Memory::size_of(spans), "A state has ", Memory::size_of(spans), " bytes, not ",
            size, '.');
    return spans;
}

std::vector<Memory::Span> Context::kv_spans(int slot, int first, int count, size_t size) const {
    check_slot(slot);
    require(first >= 0 && count >= 0 && count <= options_.n_ctx - first, "Tokens ", first, " to ",
            int64_t(first) + count, " lie outside the context of ", options_.n_ctx, '.');
    require(size == count * kv_bytes_per_token(), "The KV cache of ", count, " tokens has ",
            count * kv_bytes_per_token(), " bytes, not ", size, '.');
    return memory_.kv_spans(slot, first, count);
}

void Context::read_state(int slot, void* data, size_t size) {
    clear_failed_slots();
    memory_.read(state_spans(slot, size), static_cast<char*>(data));
}

void Context::write_state(int slot, int length, const void* data, size_t size) {
    require(length >= 0 && length <= options_.n_ctx, "A state of ", length,
            " tokens does not fit the context of ", options_.n_ctx, '.');
    memory_.write(state_spans(slot, size), static_cast<const char*>(data));
    lengths_[slot] = length;
}

void Context::read_kv(int slot, int first, int count, void* data, size_t size) {
    memory_.read(kv_spans(slot, first, count, size), static_cast<char*>(data));
}

void Context::write_kv(int slot, int first, int count, const void* data, size_t size) {
    memory_.write(kv_spans(slot, first, count, size), static_cast<const char*>(data));
}

}  // namespace qn
