#include "runtime/report.h"

#include <algorithm>
#include <iomanip>
#include <set>

namespace qn {
namespace {

std::string quote(const std::string& text) { return join(std::quoted(text)); }

std::string separated(const std::vector<std::string>& items) {
    std::string text;
    for (const std::string& item : items) text += (text.empty() ? "" : ",") + item;
    return text;
}

std::string tensor_fields(const ggml_tensor* t) {
    return join(R"("type":")", ggml_type_name(t->type), R"(","ne":[)", t->ne[0], ',', t->ne[1], ',',
                t->ne[2], ',', t->ne[3], R"(],"contiguous":)", std::boolalpha,
                ggml_is_contiguous(t), R"(,"contiguous_rows":)", ggml_is_contiguous_rows(t),
                R"(,"nb":[)", t->nb[0], ',', t->nb[1], ',', t->nb[2], ',', t->nb[3],
                R"(],"offset":)", t->view_offs);
}

std::vector<std::string> describe_nodes(const Builder& builder) {
    std::vector<std::string> nodes;
    for (const Builder::Node& node : builder.nodes()) {
        std::vector<std::string> sources;
        for (const ggml_tensor* source : node.tensor->src) {
            if (source) sources.push_back('{' + tensor_fields(source) + '}');
        }
        nodes.push_back(join(R"({"op":")", ggml_op_desc(node.tensor), R"(","device":)",
                             quote(builder.phase_of(node).device->name), ',',
                             tensor_fields(node.tensor), R"(,"sources":[)", separated(sources),
                             "]}"));
    }
    return nodes;
}

// Attention's work is noted for one row of the cache, as its graph serves many positions.
Work work_of(const Graph& graph, const std::string& name) {
    const auto noted = graph.notes.work.find(name);
    if (noted == graph.notes.work.end()) return {};
    if (name != "attention") return noted->second;
    Work work;
    for (const Span& span : graph.builder->step().spans) {
        work.flops +=
            noted->second.flops * span.n_tokens * (span.position + (span.n_tokens + 1) / 2.0);
        work.bytes += noted->second.bytes * (span.position + span.n_tokens);
    }
    return work;
}

std::vector<std::string> describe_ops(const Graph& graph) {
    struct Total {
        const Builder::Phase* phase;
        int calls;
        Measured measured;
    };
    std::vector<Total> totals;
    std::map<std::string, int> calls_by_name;
    // A declined phase has no nodes. Launches do not tell, as one may serve several phases.
    std::set<int> served;
    for (const Builder::Node& node : graph.builder->nodes()) {
        if (node.kind != Builder::Kind::view) served.insert(node.phase);
    }
    for (const int i : served) {
        const Builder::Phase& phase = graph.builder->phases()[i];
        const Measured& measured = graph.plan->measured()[i];
        auto total = std::find_if(totals.begin(), totals.end(), [&](const Total& t) {
            return t.phase->name == phase.name && t.phase->device->name == phase.device->name &&
                   std::string(t.phase->tier) == phase.tier;
        });
        if (total == totals.end()) total = totals.insert(total, {&phase, 0, {}});
        ++total->calls;
        ++calls_by_name[phase.name];
        total->measured.launches += measured.launches;
        total->measured.seconds += measured.seconds;
    }
    std::vector<std::string> ops;
    for (const auto& [phase, calls, measured] : totals) {
        const Work work = work_of(graph, phase->name);
        const double share = double(calls) / calls_by_name[phase->name];
        ops.push_back(join(std::setprecision(12), R"({"name":)", quote(phase->name), R"(,"tier":)",
                           quote(phase->tier), R"(,"device":)", quote(phase->device->name),
                           R"(,"calls":)", calls, R"(,"launches":)", measured.launches,
                           R"(,"bytes":)", work.bytes * share, R"(,"flops":)", work.flops * share,
                           R"(,"seconds":)", measured.seconds, '}'));
    }
    return ops;
}

}  // namespace

std::string report(const Engine& engine, const Graph* graph,
                   const std::function<size_t(const Device&)>& other_bytes) {
    std::map<std::string, size_t> bytes_by_name;
    for (const Backend& backend : engine.backends()) {
        bytes_by_name[backend.device->name] +=
            engine.bytes_on(*backend.device) + other_bytes(*backend.device);
    }
    std::vector<std::string> bytes, ops, nodes, traced;
    for (const auto& [name, size] : bytes_by_name) bytes.push_back(join(quote(name), ':', size));
    if (graph) {
        ops = describe_ops(*graph);
        nodes = describe_nodes(*graph->builder);
        for (const auto& [name, x] : graph->notes.traced) {
            traced.push_back(join(quote(name), ":[", x->ne[1], ',', x->ne[0], ']'));
        }
    }
    return join(R"({"builds":)", engine.n_builds(), R"(,"bytes":{)", separated(bytes),
                R"(},"ops":[)", separated(ops), R"(],"nodes":[)", separated(nodes),
                R"(],"traced":{)", separated(traced), "}}");
}

}  // namespace qn
