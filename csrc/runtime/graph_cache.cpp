#include "runtime/graph_cache.h"

#include <optional>

namespace qn {
namespace {

// Enough for every number of sequences at two depths. Plans that own memory have a budget instead,
// beyond the few that a round of drafts takes.
constexpr size_t kMaxGraphs = 160, kMaxOwners = 24, kFewestOwners = 4, kMaxOwnedBytes = 192 << 20;

}  // namespace

GraphCache::Entry* GraphCache::find(const Key& shape, const std::function<Key()>& members) {
    std::optional<Key> wanted;
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
        if (entry->shape != shape || !entry->graph.can_run()) continue;
        if (entry->graph.builder->is_bound()) {
            if (!wanted) wanted = members();
            if (entry->members != *wanted) continue;
        }
        entries_.splice(entries_.begin(), entries_, entry);
        return &*entry;
    }
    return nullptr;
}

GraphCache::Entry& GraphCache::add(Entry entry) {
    entries_.push_front(std::move(entry));
    size_t n_graphs = 0, n_owners = 0, owned_bytes = 0;
    entries_.remove_if([&](const Entry& kept) {
        if (!kept.graph.can_run() || ++n_graphs > kMaxGraphs) return true;
        const size_t bytes = kept.graph.plan.use_count() == 1 ? kept.graph.plan->own_bytes() : 0;
        owned_bytes += bytes;
        return bytes > 0 && ++n_owners > kFewestOwners &&
               (n_owners > kMaxOwners || owned_bytes > kMaxOwnedBytes);
    });
    return entries_.front();
}

const GraphCache::Entry* GraphCache::latest() const {
    return !entries_.empty() && entries_.front().graph.can_run() ? &entries_.front() : nullptr;
}

bool GraphCache::clear() {
    const bool had_any = !entries_.empty();
    entries_.clear();
    return had_any;
}

size_t GraphCache::bytes_on(const Device& device) const {
    size_t bytes = 0;
    for (const Entry& entry : entries_) {
        if (entry.graph.plan.use_count() == 1) bytes += entry.graph.plan->bytes_on(device);
    }
    return bytes;
}

}  // namespace qn
