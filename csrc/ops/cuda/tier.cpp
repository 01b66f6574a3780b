#include "ops/cuda/tier.h"

namespace qn::cuda {

CudaTier::CudaTier(int) {}

}  // namespace qn::cuda
