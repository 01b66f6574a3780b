#include "state/pool.h"

namespace qn {
namespace {

constexpr const char* kPurpose = "a sequence's state";

// Left to a GPU's driver, which needs memory for kernels and captured graphs as it goes.
constexpr size_t kDriverBytes = 160 << 20;

// Kept for the next request, as a GPU's allocations take a millisecond and fresh RAM faults.
constexpr size_t kSpareRamBytes = 192 << 20, kSpareGpuBytes = 1 << 30;

}  // namespace

// An allocation's deleter.
struct Pool::Return {
    Pool &owner, *payer;
    Slab& slab;

    void operator()(const DeviceBytes* returned) const {
        const bool is_ram = slab.device->is_cpu();
        slab.unused.push_back(returned->data);
        payer->own_.used -= returned->size;
        owner.ram_.used -= is_ram ? returned->size : 0;
        delete returned;
        if (slab.is_empty()) owner.trim_to(is_ram ? kSpareRamBytes : kSpareGpuBytes);
    }
};

Allocation Pool::take(const Device& device, size_t bytes, int n_together) {
    const size_t in_ram = device.is_cpu() ? bytes : 0;
    if (!ram_.has(in_ram)) throw out_of_memory(device, kPurpose, ram_.used + in_ram);
    require_room(device, bytes);
    Slab& slab = slab_with_room(device, bytes, n_together);
    const auto* const taken = new DeviceBytes{slab.buffer.get(), slab.unused.back(), bytes};
    slab.unused.pop_back();
    own_.used += bytes, ram_.used += in_ram;
    return Allocation(taken, Return{*this, this, slab});
}

void Pool::take_over(const Allocation& allocation) {
    Return& terms = *std::get_deleter<Return>(allocation);
    if (terms.payer == this) return;
    require_room(*terms.slab.device, allocation->size);
    terms.payer->own_.used -= allocation->size;
    own_.used += allocation->size;
    terms.payer = this;
}

void Pool::require_room(const Device& device, size_t bytes) const {
    if (!own_.has(bytes))
        throw Error(QN_OUT_OF_MEMORY, out_of_memory(device, kPurpose, own_.used + bytes).what());
}

Pool::Slab& Pool::slab_with_room(const Device& device, size_t bytes, size_t count) {
    for (Slab& slab : slabs_) {
        if (slab.device == &device && slab.bytes == bytes && !slab.unused.empty()) return slab;
    }
    try {
        return add_slab(device, bytes, count);
    } catch (const Error&) {
        if (!trim() && count == 1) throw;
        return add_slab(device, bytes, 1);
    }
}

Pool::Slab& Pool::add_slab(const Device& device, size_t bytes, size_t count) {
    if (make_room_) make_room_(device, count * bytes);
    // Some drivers never refuse, and put what does not fit into RAM.
    const uint64_t free = device.is_cpu() ? 0 : device.free_bytes();
    if (free > 0 && count * bytes + kDriverBytes > free)
        throw out_of_memory(device, kPurpose, count * bytes + kDriverBytes);
    Slab slab{
        &device, Buffer(device, device.buffer_type(), count * bytes, kPurpose), bytes, count, {}};
    for (size_t i = count; i-- > 0;) slab.unused.push_back(slab.buffer.base() + i * bytes);
    return slabs_.emplace_back(std::move(slab));
}

bool Pool::trim_to(size_t spare_bytes) {
    constexpr int kMaxSpareSlabs = 32;
    const size_t before = slabs_.size();
    int n_spare = 0;
    slabs_.remove_if([&](const Slab& slab) {
        if (!slab.is_empty()) return false;
        if (slab.buffer.size() > spare_bytes || ++n_spare > kMaxSpareSlabs) return true;
        spare_bytes -= slab.buffer.size();
        return false;
    });
    return slabs_.size() < before;
}

size_t Pool::bytes_on(const Device& device) const {
    size_t bytes = 0;
    for (const Slab& slab : slabs_) {
        if (slab.device == &device) bytes += slab.buffer.size();
    }
    return bytes;
}

}  // namespace qn
