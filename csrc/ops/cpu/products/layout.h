// Divides a workspace into arrays before it has an address.
#pragma once

#include <cstddef>

#include "base/tensor.h"

namespace qn::cpu {

template <class T>
struct Region {
    size_t offset = 0;

    T* in(char* memory) const { return reinterpret_cast<T*>(memory + offset); }
};

class Layout {
public:
    template <class T>
    Region<T> add(size_t count) {
        const Region<T> region{bytes_};
        // Processors fetch cache lines in pairs, and threads should share none by accident.
        bytes_ += round_up<size_t>(count * sizeof(T), 128);
        return region;
    }

    size_t bytes() const { return bytes_; }

private:
    size_t bytes_ = 0;
};

}  // namespace qn::cpu
