// Routers are trained in BF16 and converted to F32, which makes them a twelfth of the bytes that a
// token reads. The CPU reads a copy without the zero halves, for the same bits.
#pragma once

#include <vector>

#include "base/buffer.h"
#include "model/dialects.h"
#include "model/placement.h"

namespace qn {

class NarrowRouters {
public:
    // Sets `narrow_router` wherever the CPU's tuned kernels route, and nothing would be lost.
    NarrowRouters(Blueprint& blueprint, const Placement& placement, qn_kernels kernels);

private:
    Tensor narrowed(const Recipe& router);

    ggml_context_ptr context_;
    std::vector<Buffer> buffers_;
};

}  // namespace qn
