#include "runtime/context.h"

#include <algorithm>

#include "runtime/report.h"

namespace qn {
namespace {

constexpr int kMaxLength = 1 << 24;
constexpr int kMaxSpans = 1024;
constexpr int kMaxRows = 1 << 15;

static_assert(QN_MAX_DRAFTS + 1 == kShortSpan);

Sampler greedy_sampler() {
    qn_sampler_options options{};
    options.top_p = options.repeat_penalty = 1;
    options.n_logprobs = -1;
    return Sampler(options);
}

}  // namespace

Context::Context(const Model& model, ExpertCache& experts, int n_threads, MemoryLimits limits)
    : model_(model),
      experts_(experts),
      engine_(model.devices(), model.kernels(), n_threads,
              {[&model](Tensor weight) -> const Device& { return model.device_of(weight); },
               [&experts](const Mlp& routed) { return experts.find(routed); }}),
      memory_{Quota{limits.ram_bytes},
              Pool(memory_.all_ram, limits.pool_bytes,
                   [&experts](const Device& device, size_t bytes) {
                       experts.make_room(device, bytes);
                   }),
              Pool(memory_.all_ram), Copier(model.devices(), n_threads)},
      passes_(model, experts, engine_, memory_.devices) {}

// ---- Sequences ----

// Pages are for tuned kernels alone, so the first layout settles whether CUDA's will run.
const Layout& Context::layout_for(qn_kv_type type_k, qn_kv_type type_v) {
    const auto reads_pages = [&](const Device& device) {
        return engine_.reads_pages(device, model_.config().attention);
    };
    if (layouts_.empty()) {
        const Layout trial(model_, type_k, type_v, reads_pages);
        Sequence sequence(memory_, trial);
        if (!passes_.probe(sequence)) engine_.drop_cuda_tiers();
    }
    return layouts_.try_emplace({type_k, type_v}, model_, type_k, type_v, reads_pages)
        .first->second;
}

qn_sequence Context::adopt(std::unique_ptr<Sequence> sequence) {
    sequences_[++n_opened_] = std::move(sequence);
    return n_opened_;
}

qn_sequence Context::open(qn_kv_type type_k, qn_kv_type type_v) {
    return adopt(std::make_unique<Sequence>(memory_, layout_for(type_k, type_v)));
}

qn_sequence Context::fork(qn_sequence source, bool is_parked) {
    return adopt(std::make_unique<Sequence>(settled(source), is_parked));
}

Sequence& Context::find(qn_sequence id) const {
    const auto found = sequences_.find(id);
    require(found != sequences_.end(), "There is no sequence ", id, '.');
    return *found->second;
}

Sequence& Context::settled(qn_sequence id) {
    Sequence& sequence = find(id);
    passes_.commit({&sequence});
    return sequence;
}

void Context::transfer(qn_sequence id, qn_part part, int first, int count, const DeviceBytes& data,
                       bool is_write) {
    std::vector<Copy> copies;
    size_t size = 0;
    for (const DeviceBytes& held : settled(id).bytes_of(part, first, count)) {
        const DeviceBytes given = data.part(std::min(size, data.size), held.size);
        copies.push_back(is_write ? Copy{given, held} : Copy{held, given});
        size += held.size;
    }
    require(size == data.size, "That part of a sequence has ", size, " bytes, not ", data.size,
            '.');
    memory_.copier.run(copies);
}

qn_usage Context::usage(const qn_sequence* ids, size_t count) const {
    qn_usage usage{};
    std::unordered_set<const void*> seen;
    for (size_t i = 0; i < count; ++i) find(ids[i]).count_bytes(seen, usage);
    return usage;
}

// ---- Steps ----

std::vector<Member> Context::checked_members(const std::vector<SpanRequest>& spans,
                                             const int32_t* tokens) const {
    require_count("The number of sequences in a step", int64_t(spans.size()), kMaxSpans);
    std::vector<Member> members;
    int64_t n_rows = 0;
    for (const auto& [span, sampler, result] : spans) {
        Sequence& sequence = find(span.sequence);
        require_count("A span's length", span.n_tokens, kMaxRows);
        require_count("A step's length", n_rows += span.n_tokens, kMaxRows);
        require_count("A sequence's length", sequence.length() + span.n_tokens, kMaxLength);
        const bool is_tentative = span.is_tentative || span.n_predicted > 0;
        require(span.n_predicted >= 0 &&
                    (!is_tentative || span.n_predicted <= kShortSpan - span.n_tokens),
                "A span has up to ", QN_MAX_DRAFTS, " drafts.");
        require(
            span.n_predicted == 0 || (span.n_tokens == 1 && model_.weights().prediction),
            "Drafts can be predicted only after a lone token, by a model with a prediction block.");
        require(!span.samples || (sampler && span.logits != QN_LOGITS_NONE),
                "A span samples with a sampler, from its logits.");
        for (const Member& other : members) {
            require(other.sequence != &sequence && &other.sequence->layout() == &sequence.layout(),
                    "A step's sequences must differ, and have the same types of KV cache.");
        }
        for (int i = 0; i < span.n_tokens; ++i) model_.check_token(tokens[i]);
        members.push_back({&sequence,
                           {tokens, tokens + span.n_tokens},
                           is_tentative ? QN_LOGITS_ALL : span.logits,
                           is_tentative,
                           sampler});
        tokens += span.n_tokens;
    }
    return members;
}

// Each draft goes through RAM, where the embeddings are. That takes a twentieth of a draft's time,
// and saves a GPU a copy of them.
void Context::add_predictions(const std::vector<SpanRequest>& spans, std::vector<Member>& members) {
    Sampler greedy = greedy_sampler();
    std::vector<Member> drafting;
    std::vector<size_t> owners;
    for (size_t i = 0; i < spans.size(); ++i) {
        if (spans[i].span.n_predicted == 0) continue;
        drafting.push_back(
            {members[i].sequence, members[i].tokens, QN_LOGITS_LAST, false, &greedy});
        if (spans[i].span.n_draft_vocab > 0)
            drafting.back().n_head_rows = spans[i].span.n_draft_vocab;
        owners.push_back(i);
    }
    while (!drafting.empty()) {
        passes_.predict(drafting);
        for (size_t i = drafting.size(); i-- > 0;) {
            Member& draft = drafting[i];
            try {
                draft.tokens[0] = greedy.sample(logits(), draft.first_logits);
            } catch (const Error& error) {  // a block's bad guess harms nothing
                if (error.status != QN_MODEL_FILE_ERROR) throw;
            }
            members[owners[i]].tokens.push_back(draft.tokens[0]);
            if (++draft.n_ahead < spans[owners[i]].span.n_predicted) continue;
            drafting.erase(drafting.begin() + i);
            owners.erase(owners.begin() + i);
        }
    }
}

// The model chooses each token as it would have alone, and goes on while a draft had guessed it.
void Context::sample(const SpanRequest& request, const Member& member) {
    const auto& [span, sampler, result] = request;
    const int n_drafts = member.is_tentative ? int(member.tokens.size()) - 1 : 0;
    const int first_row =
        member.first_logits +
        (member.logits == QN_LOGITS_ALL ? int(member.tokens.size()) - 1 - n_drafts : 0);
    for (int i = 0; i <= n_drafts; ++i) {
        try {
            result.sampled[i] = sampler->sample(logits(), first_row + i);
        } catch (const Error& error) {  // it concerns no other span, and qn_sample will repeat it
            if (error.status == QN_DEVICE_ERROR) throw;
            result.failed = true;
            break;
        }
        ++result.n_sampled;
        if (i == n_drafts) break;
        if (span.n_imposed < 0 ? result.sampled[i] != result.drafts[i] : i == span.n_imposed) break;
    }
    if (member.is_tentative) member.sequence->keep(std::max(result.n_sampled, 1));
}

void Context::eval(const std::vector<SpanRequest>& spans, const int32_t* tokens) {
    std::vector<Member> members = checked_members(spans, tokens);
    std::vector<Sequence*> sequences;
    for (const Member& member : members) sequences.push_back(member.sequence);
    passes_.commit(sequences);
    bool predicts = false;
    for (size_t i = 0; i < spans.size(); ++i) {
        const qn_span& span = spans[i].span;
        sequences[i]->reserve(span.n_tokens + span.n_predicted, members[i].is_tentative);
        predicts |= span.n_predicted > 0;
    }

    if (predicts) add_predictions(spans, members);
    passes_.advance(members);
    for (size_t i = 0; i < spans.size(); ++i) {
        const Member& member = members[i];
        qn_span_result& result = spans[i].result = {};
        result.evaluated = true;
        result.first_row = member.first_logits;
        if (member.is_tentative)
            std::copy(member.tokens.begin() + 1, member.tokens.end(), result.drafts);
        if (spans[i].span.samples) sample(spans[i], member);
    }
    const auto [uses, hits] = experts_.end_step();
    for (const SpanRequest& span : spans)
        span.result.n_expert_uses = uses, span.result.n_expert_hits = hits;
}

void Context::predict(qn_sequence id, int32_t token) {
    require(model_.weights().prediction.has_value(), "The model has no prediction block.");
    model_.check_token(token);
    std::vector<Member> members{{&settled(id), {token}}};
    members[0].sequence->reserve(1);
    passes_.predict(members);
}

// ---- Looking inside ----

std::string Context::report() const {
    return qn::report(engine_, passes_.latest(), [&](const Device& device) {
        return passes_.bytes_on(device) + memory_.devices.bytes_on(device) +
               memory_.ram.bytes_on(device) + experts_.bytes_on(device);
    });
}

void Context::read_trace(const std::string& name, float* data, size_t count) const {
    const Graph* graph = passes_.latest();
    require(graph && graph->notes.traced.count(name), "The last step traced no ", name, '.');
    read_rows(graph->notes.traced.at(name), data, count);
}

}  // namespace qn
