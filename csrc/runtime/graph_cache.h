// The graphs that have run lately, by what tells one step's from another's.
#pragma once

#include <list>

#include "runtime/engine.h"
#include "runtime/logits.h"

namespace qn {

class GraphCache {
public:
    using Key = std::vector<int64_t>;

    struct Entry {
        Key shape;
        Key members;  // the spans' lengths and addresses, if the graph is bound to them
        Graph graph;
        Logits::Nodes logits;
        Tensor hidden = nullptr;
    };

    // Null if there is none. `members` is called only if a graph needs them.
    Entry* find(const Key& shape, const std::function<Key()>& members);

    // It may drop others.
    Entry& add(Entry entry);

    // The one found or added last, or null.
    const Entry* latest() const;

    // Returns whether there were any.
    bool clear();

    size_t bytes_on(const Device& device) const;

private:
    std::list<Entry> entries_;  // the latest first
};

}  // namespace qn
