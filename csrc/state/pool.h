// Memory for states and pages, which come and go in a few sizes.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "base/device_bytes.h"

namespace qn {

// It returns to its pool, which must outlive it.
using Allocation = std::shared_ptr<const DeviceBytes>;

struct Quota {
    uint64_t limit, used = 0;

    bool has(size_t bytes) const { return bytes <= limit - used; }
};

class Pool {
public:
    // Asks others for memory, before it takes that much more of a device's.
    using MakeRoom = std::function<void(const Device&, size_t bytes)>;

    // What it takes from the CPU also counts against `ram`, which pools share.
    explicit Pool(Quota& ram, uint64_t limit = UINT64_MAX, MakeRoom make_room = {})
        : own_{limit}, ram_(ram), make_room_(std::move(make_room)) {}
    Pool(const Pool&) = delete;

    // Uninitialised. `n_together` of this size are taken from the device at a time, if they fit.
    Allocation take(const Device& device, size_t bytes, int n_together = 1);

    // From now on another pool's allocation counts as this one's. It stays where it is.
    void take_over(const Allocation& allocation);

    // Returns whether it had anything unused to give back.
    bool trim() { return trim_to(0); }

    uint64_t used_bytes() const { return own_.used; }
    size_t bytes_on(const Device& device) const;

private:
    struct Slab {
        const Device* device;
        Buffer buffer;
        size_t bytes, count;  // of each allocation, and their number
        std::vector<char*> unused;

        bool is_empty() const { return unused.size() == count; }
    };

    struct Return;

    void require_room(const Device& device, size_t bytes) const;
    Slab& add_slab(const Device& device, size_t bytes, size_t count);
    Slab& slab_with_room(const Device& device, size_t bytes, size_t count);
    bool trim_to(size_t spare_bytes);

    Quota own_;
    Quota& ram_;
    MakeRoom make_room_;
    std::list<Slab> slabs_;
};

}  // namespace qn
