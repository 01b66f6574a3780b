// Reading a mapped page that its file no longer has, or that the disk cannot deliver, is a SIGBUS
// on whichever thread does it. Within a trap's range it instead turns the whole range to zeros, so
// the work under way runs to its end, and its caller can report the failure.
#pragma once

#include <cstddef>

namespace qn {

class FaultTrap {
public:
    // The range is a whole read-only mapping, and must outlive the trap.
    FaultTrap(const char* data, size_t size);
    ~FaultTrap();
    FaultTrap(const FaultTrap&) = delete;
    FaultTrap& operator=(const FaultTrap&) = delete;

    bool has_sprung() const;

    struct Entry;

private:
    Entry& entry_;
};

}  // namespace qn
