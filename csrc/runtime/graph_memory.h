// Memory that graphs share, as only one of them runs at a time.
#pragma once

#include <functional>
#include <map>

#include "base/device_bytes.h"
#include "runtime/plan.h"

namespace qn {

class GraphMemory {
public:
    // With `grows_ahead` it takes more than is asked for, so as to move less often.
    GraphMemory(const Backends& backends, bool grows_ahead)
        : backends_(backends), grows_ahead_(grows_ahead) {}

    // The workspace, the inputs and the scratch.
    void place_leaves(Builder& builder);

    // The nodes' results. Those of the CPU go into memory of type `in_ram`.
    void place_results(Builder& builder, ggml_backend_buffer_type_t in_ram);

    // Fills the inputs. Each GPU's lie together, and `send` gets a page-locked image of them.
    using Send = std::function<void(const Device&, const DeviceBytes& target, const char* image)>;
    void write_inputs(const Builder& builder, const Send& send);

    // It changes whenever the graphs placed so far lose their addresses.
    uint64_t version() const { return version_; }
    void forget_graphs() { ++version_; }

    size_t bytes_on(const Device& device) const;

private:
    size_t result_bytes_on(const Device& device) const;

    const Backends& backends_;
    bool grows_ahead_;
    std::map<const Device*, Buffer> leaves_, images_;
    ggml_gallocr_ptr allocator_;
    uint64_t version_ = 0;
};

}  // namespace qn
