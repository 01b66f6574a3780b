// Gives the weights their memory: the file's mapping where a device can read that, else a copy.
#pragma once

#include <functional>
#include <set>
#include <vector>

#include "base/buffer.h"
#include "model/placement.h"

namespace qn {

class WeightMemory {
public:
    using Progress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

    WeightMemory(const std::vector<Recipe>& recipes, const Placement& placement, int n_threads,
                 const Progress& progress);

    // Those that the weights are still read from.
    const std::set<const MappedFile*>& mapped_files() const { return mapped_files_; }

private:
    using Group = std::vector<const Recipe*>;

    void map(const Device& device, const Group& group);
    void allocate(const Device& device, const Group& group);

    std::set<const MappedFile*> mapped_files_;
    std::vector<ggml_backend_buffer_ptr> mappings_;
    std::vector<Buffer> copies_;
};

}  // namespace qn
