// Counters on the GPU by which blocks learn that they are the last to arrive.
#pragma once

#include <memory>

namespace qn::cuda {

// They start at zero, and every kernel leaves them so.
class Counters {
public:
    static constexpr int kCount = 16384;

    Counters();
    unsigned* data() const { return data_.get(); }

private:
    std::shared_ptr<unsigned> data_;
};

}  // namespace qn::cuda
