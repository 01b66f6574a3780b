#include "runtime/passes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/transformer.h"
#include "ops/portable/delta_forms.h"

namespace qn {
namespace {

// Graphs of more rows hold too much memory to be kept, and run too long to need it.
constexpr int kMaxSmallRows = 256;

std::vector<float> copy_of(Tensor vector) {
    std::vector<float> values(ggml_nelements(vector));
    read_rows(vector, values.data(), values.size());
    return values;
}

void rms_norm(float* x, const std::vector<float>& weight, float eps) {
    constexpr size_t kSums = 16;  // which the compiler makes a vector of
    float sums[kSums] = {};
    size_t i = 0;
    for (; i + kSums <= weight.size(); i += kSums) {
        for (size_t j = 0; j < kSums; ++j) sums[j] += x[i + j] * x[i + j];
    }
    for (; i < weight.size(); ++i) sums[0] += x[i] * x[i];
    const float scale =
        1 / std::sqrt(std::accumulate(sums, sums + kSums, 0.f) / float(weight.size()) + eps);
    for (i = 0; i < weight.size(); ++i) x[i] *= scale * weight[i];
}

Tensor first_rows(Builder& builder, Tensor matrix, int count) {
    if (count >= matrix->ne[1]) return matrix;
    const DeviceBytes bytes{matrix->buffer, row<char>(matrix), ggml_nbytes(matrix)};
    Tensor part = tensor_at(builder.ctx(), bytes, 0, matrix->type, {matrix->ne[0], count});
    part->extra = matrix->extra;
    return set_scales(part, scales_of(matrix));
}

}  // namespace

Passes::Passes(const Model& model, ExpertCache& experts, Engine& engine, Pool& pool)
    : model_(model),
      experts_(experts),
      engine_(engine),
      pool_(pool),
      logits_(model.device_of(model.weights().output)) {
    if (const auto& block = model.weights().prediction) {
        output_norm_ = copy_of(model.weights().output_norm.weight);
        head_norm_ = copy_of(block->head_norm.weight);
    }
}

// ---- What a pass consists of ----

void Passes::lay_out(Kind kind, std::vector<Member>& members) {
    members_.clear();
    for (Member& member : members) members_.push_back(&member);
    std::stable_sort(members_.begin(), members_.end(), [](const Member* a, const Member* b) {
        return a->tokens.size() < b->tokens.size();
    });
    step_.spans.clear(), tokens_.clear(), logits_rows_.clear(), hidden_rows_.clear(),
        draws_.clear();
    n_candidates_ = n_head_rows_ = 0;
    for (Member* member : members_) {
        const int first = int(tokens_.size()), count = int(member->tokens.size()),
                  end = first + count;
        const Span& span = step_.spans.emplace_back(
            Span{member->sequence, first, count, member->sequence->length() + member->n_ahead,
                 member->is_tentative});
        tokens_.insert(tokens_.end(), member->tokens.begin(), member->tokens.end());
        if (kind == Kind::commit) continue;

        n_head_rows_ = std::max(n_head_rows_, member->n_head_rows);
        member->first_logits = int(logits_rows_.size());
        const int n_logits =
            member->logits == QN_LOGITS_ALL ? count : member->logits == QN_LOGITS_LAST;
        for (int i = 0; i < n_logits; ++i) {
            logits_rows_.push_back(end - n_logits + i);
            draws_.push_back(member->sampler ? member->sampler->request(i) : DrawRequest{});
        }
        if (member->sampler && n_logits > 0)
            n_candidates_ = std::max(n_candidates_, member->sampler->n_candidates());
        for (int row = span.is_short() ? first : end - 1; row < end; ++row)
            hidden_rows_.push_back(row);
    }
    step_.n_rows = int(tokens_.size());
    all_rows_.resize(step_.n_rows);
    std::iota(all_rows_.begin(), all_rows_.end(), 0);
}

Tensor Passes::embeddings(Builder& builder, bool for_prediction) {
    const auto& layers = model_.placement().layers;
    builder.begin({"embedding", "copy", for_prediction ? layers.back() : layers.front()});
    const auto embed = for_prediction ? &Model::embed_for_prediction : &Model::embed;
    return builder.input(GGML_TYPE_F32, {model_.config().n_embd, step_.n_rows},
                         [this, embed, n_threads = builder.n_threads()](void* data) {
                             (model_.*embed)(tokens_.data(), step_.n_rows,
                                             static_cast<float*>(data), n_threads);
                         });
}

// Hidden states stay in RAM between passes, as embeddings do: they are as small, and a fork or a
// rejected draft then costs no call to a device.
Tensor Passes::carried(Builder& builder) {
    builder.begin({"embedding", "copy", model_.placement().layers.back()});
    return builder.input(
        GGML_TYPE_F32, {model_.config().n_embd, int64_t(members_.size())}, [this](void* data) {
            auto* row = static_cast<float*>(data);
            for (const Member* member : members_) {
                const auto& hidden =
                    member->n_ahead > 0 ? member->hidden : member->sequence->hidden();
                row = std::copy(hidden.begin(), hidden.end(), row);
            }
        });
}

void Passes::describe(Kind kind, Builder& builder, Ops& ops, GraphCache::Entry& entry) {
    const Weights& weights = model_.weights();
    const auto& block = weights.prediction;
    if (kind == Kind::commit) {
        for (int i = 0; i < int(layout().delta_groups.size()); ++i) {
            const auto& [device, n_layers] = layout().delta_groups[i];
            ops.commit(*device, {layout().delta, i, n_layers});
        }
        return;
    }
    Tensor embedded = embeddings(builder, kind == Kind::predict), hidden = nullptr,
           logits = nullptr;
    if (kind == Kind::predict) {
        Tensor input = prediction_input(ops, embedded, nullptr, carried(builder), weights);
        hidden = qn::predict(ops, input, *block, *layout().prediction);
        logits =
            head(ops, hidden, block->head_norm, first_rows(builder, block->head, n_head_rows_));
    } else {
        Tensor x = trunk(ops, embedded, weights, layout(), block ? all_rows_ : logits_rows_);
        if (block) {
            if (block->embedding != weights.embedding) embedded = embeddings(builder, true);
            Tensor input = prediction_input(ops, embedded, x, carried(builder), weights);
            remember(ops, input, *block, *layout().prediction);
            hidden = ops.take_rows(x, hidden_rows_);
            x = ops.take_rows(x, logits_rows_);
        }
        if (x) logits = head(ops, x, weights.output_norm, weights.output);
    }
    entry.logits = logits_.add_nodes(ops, logits, n_candidates_);
    entry.hidden = ops.deliver(hidden);
}

// ---- Finding its graph ----

GraphCache::Key Passes::shape(Kind kind) const {
    GraphCache::Key key{
        int(kind),     mode_,       int64_t(intptr_t(&layout())), int64_t(logits_rows_.size()),
        n_candidates_, n_head_rows_};
    for (const SpanSet& set : step_.sets()) {
        if (kind == Kind::commit) {
            key.push_back(set.n_spans);
        } else {
            key.insert(key.end(), {set.n_spans, set.n_rows, set.is_plain, set.n_kv});
        }
    }
    return key;
}

GraphCache::Key Passes::addresses(Kind kind) const {
    GraphCache::Key key;
    const auto add = [&](const DeviceBytes& bytes) {
        key.insert(key.end(), {intptr_t(bytes.buffer), intptr_t(bytes.data), int64_t(bytes.size)});
    };
    for (const Span& span : step_.spans) {
        key.insert(key.end(), {span.n_tokens, span.is_tentative});
        for (int group = 0; kind != Kind::predict && group < int(layout().delta_groups.size());
             ++group) {
            add(span.sequence->state(group));
            if (span.is_tentative) add(span.sequence->record(group));
        }
        for (int group = 0; kind != Kind::commit && group < int(layout().kv_groups.size());
             ++group) {
            if (layout().kv_groups[group].is_paged) continue;
            key.push_back(span.n_kv());
            add(span.sequence->page(group, 0));
        }
    }
    return key;
}

// ggml aborts when a graph outgrows its room, so this bounds the longest lowering of each op.
size_t Passes::max_nodes() const {
    const Config& config = model_.config();
    size_t layer = 160 + 2 * config.n_expert_used;
    for (const Span& span : step_.spans) {
        if (binds_spans_)
            layer += 96 + 4 * config.conv_kernel + portable::max_delta_rule_nodes(1, span.n_tokens);
    }
    return (config.n_layer() + 2) * layer;
}

bool Passes::probe(Sequence& sequence) {
    binds_spans_ = true;
    bool is_bound = false;
    for (const int n_tokens : {1, kShortSpan, 64}) {
        sequence.reserve(n_tokens);
        std::vector<Member> members{{&sequence, std::vector<int32_t>(n_tokens)}};
        lay_out(Kind::advance, members);
        GraphCache::Entry entry;
        const Graph graph = engine_.lower(
            step_, max_nodes(), QN_INSPECT_OFF,
            [&](Builder& builder, Ops& ops) { describe(Kind::advance, builder, ops, entry); });
        if (!engine_.can_run(*graph.builder)) return false;
        is_bound |= n_tokens <= kShortSpan && graph.builder->is_bound();
    }
    binds_spans_ = is_bound;
    return true;
}

GraphCache::Entry& Passes::find_or_build(Kind kind) {
    GraphCache::Entry entry{shape(kind), {}, {}, {}};
    if (auto* found = cache_.find(entry.shape, [&] { return addresses(kind); })) return *found;
    const bool is_small = step_.spans.back().is_short() && step_.n_rows <= kMaxSmallRows;
    while (!entry.graph.plan) {
        try {
            entry.graph = engine_.build(
                step_, max_nodes(), mode_, is_small,
                [&](Builder& builder, Ops& ops) { describe(kind, builder, ops, entry); });
        } catch (const Error& error) {
            if (!error.lacks_memory() || !free_memory()) throw;
        }
    }
    for (const Backend& backend : engine_.backends()) experts_.make_room(*backend.device, 0);
    entry.members = addresses(kind);
    return cache_.add(std::move(entry));
}

// Returns whether there was any.
bool Passes::free_memory() { return pool_.trim() || experts_.give_way() || cache_.clear(); }

// ---- Running it ----

const GraphCache::Entry& Passes::run(Kind kind, std::vector<Member>& members) {
    logits_.clear();
    lay_out(kind, members);
    const GraphCache::Entry& entry = find_or_build(kind);
    const Device& output = model_.device_of(model_.weights().output);
    if (entry.hidden)
        hidden_.reserve(cpu_device(), staging_type(output), ggml_nbytes(entry.hidden),
                        "a step's results");
    logits_.begin(entry.logits, int(logits_rows_.size()), draws_);
    try {
        experts_.run([&] { entry.graph.run(); });
    } catch (...) {
        // Some layers have advanced and others not.
        logits_.clear();
        cache_.clear();
        for (Member& member : members) member.sequence->clear();
        throw;
    }
    return entry;
}

const float* Passes::fetch_hidden(Tensor hidden, const std::vector<float>& norm) {
    auto* const rows = reinterpret_cast<float*>(hidden_.base());
    read_rows(hidden, rows, size_t(ggml_nelements(hidden)));
    for (int64_t i = 0; i < hidden->ne[1]; ++i)
        rms_norm(rows + i * hidden->ne[0], norm, model_.config().eps);
    return rows;
}

void Passes::advance(std::vector<Member>& members) {
    const GraphCache::Entry& entry = run(Kind::advance, members);
    const float* hidden = entry.hidden ? fetch_hidden(entry.hidden, output_norm_) : nullptr;
    const int width = layout().hidden_size;
    for (size_t i = 0; i < members_.size(); ++i) {
        const Span& span = step_.spans[i];
        const int n_rows = span.is_short() ? span.n_tokens : 1;
        members_[i]->sequence->advance(span.n_tokens, span.is_tentative,
                                       hidden + (span.is_tentative ? 0 : n_rows - 1) * width);
        hidden += n_rows * width;
    }
}

void Passes::predict(std::vector<Member>& members) {
    const float* hidden = fetch_hidden(run(Kind::predict, members).hidden, head_norm_);
    for (Member* member : members_) {
        member->hidden.assign(hidden, hidden + head_norm_.size());
        hidden += head_norm_.size();
    }
}

void Passes::commit(const std::vector<Sequence*>& sequences) {
    std::vector<Member> members;
    for (Sequence* sequence : sequences) {
        if (const int count = sequence->n_pending())
            members.push_back({sequence, std::vector<int32_t>(count), QN_LOGITS_NONE, true});
    }
    if (!members.empty() && !members.front().sequence->layout().delta_groups.empty())
        run(Kind::commit, members);
    for (Member& member : members) member.sequence->mark_committed();
}

}  // namespace qn
