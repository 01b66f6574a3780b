#include "ops/cuda/products/choice.cuh"

#include "ops/cuda/launch.h"

namespace qn::cuda {
namespace {

__global__ void __launch_bounds__(kWarp)
    choose_kernel(const __grid_constant__ Mixture m, Choice* choices) {
    __shared__ Shortlist shortlist;
    start_next_grid();
    wait_for_inputs();
    const Choice choice = fill_slots(m, Scores::load(m, int(blockIdx.x)), shortlist);
    if (lane_index() < m.n_slots()) choices[blockIdx.x * m.n_slots() + lane_index()] = choice;
}

}  // namespace

void launch_choice(const Mixture& m, Choice* choices, void* stream) {
    launch(choose_kernel, {unsigned(m.input.n_tokens), kWarp}, stream, m, choices);
}

}  // namespace qn::cuda
