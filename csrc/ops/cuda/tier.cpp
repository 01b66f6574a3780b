#include "ops/cuda/tier.h"

#include "ops/cuda/launch.h"

namespace qn::cuda {

CudaTier::CudaTier(int ordinal) : ordinal_(ordinal) {}

void select_gpu(int ordinal) { check(cudaSetDevice(ordinal), "select a GPU"); }

void CudaTier::activate() { select_gpu(ordinal_); }

}  // namespace qn::cuda
