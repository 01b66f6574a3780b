// One token of the delta net. A team of blocks keeps one value head's state in registers, and
// fetches it while the kernel before still runs; only the token's own inputs are read after the
// wait.
//
// A Team has kSize blocks and lives in shared memory. After join(), which is a barrier of the team,
// any block may send() floats to the first, which has them after receive() or, if it is alone,
// after __syncthreads().
#pragma once

#include "ops/cuda/delta/token.cuh"
#include "ops/cuda/launch.h"

namespace qn::cuda {

template <int kDim, class Team>
struct StepShared {
    alignas(16) float qk[2][kDim], v_gain[2][kDim], output[kDim];
    Team team;
    bool is_last_reader;
};

template <int kDim, class Team>
__global__ void __launch_bounds__(2 * kDim, 2)
    step(const DeltaArgs all, unsigned* counters, unsigned n_other_readers) {
    auto& shared = *dynamic_shared<StepShared<kDim, Team>>();
    start_next_grid();
    const int rank = blockIdx.x % Team::kSize, head = blockIdx.x / Team::kSize, seq = blockIdx.y;
    const DeltaArgs args = all.of_sequence(seq);
    const DeltaHeads& heads = args.heads;
    const int key_head = heads.key_head(head);
    const int64_t head_offset = (int64_t(seq) * heads.n_value + head) * kDim;
    const int first_row = rank * (kDim / Team::kSize);
    StateRows<kDim, 4 / Team::kSize> state(args.state + (head * kDim + first_row) * kDim,
                                           int(threadIdx.x));

    // The block's first half fetches an element of q and of v, and its second half of k and of z.
    const int half = threadIdx.x / kDim, element = threadIdx.x % kDim;
    const int key_offset = key_head * kDim + element, value_offset = head * kDim + element;
    const float* const qk_source = (half ? args.k : args.q)[seq] + key_offset;
    const float* const vz_source = (half && args.is_net ? args.net.z : args.v)[seq] + value_offset;
    const int qk_channel = half * heads.key_width() + key_offset,
              v_channel = 2 * heads.key_width() + value_offset;
    const Gating gating(args, head);
    ConvChannel qk_conv{{args, 0, qk_channel}}, vz_conv{{args, 0, v_channel}};
    float gain = 1;
    if (args.is_net) {
        if (half) gain = args.net.norm[element];
        if (!half) vz_conv.load(args.net, v_channel);
        qk_conv.load(args.net, qk_channel);
        // Storing what depends on the conv state holds the barrier until that has really been read.
        shared.qk[half][element] = qk_conv.old_terms() + vz_conv.old_terms();
    }
    shared.team.join(kDim);

    // A key head's conv state serves several teams, so the last one to have read it updates it.
    const bool keeps_conv = args.is_net && rank == Team::kSize - 1;
    unsigned n_earlier_readers = 0;
    wait_for_inputs();
    if (keeps_conv && threadIdx.x == 0) {
        n_earlier_readers = atomicInc(&counters[seq * heads.n_key + key_head], n_other_readers);
    }
    const float qk = *qk_source, vz = *vz_source;
    const Gates raw_gates = gating.read(args, seq);
    shared.qk[half][element] = args.is_net ? qk_conv.activate(qk) : qk;
    shared.v_gain[half][element] = args.is_net ? vz_conv.activate(vz) * gain : vz;
    __syncthreads();
    state.update(args, shared.qk, shared.v_gain[0] + first_row, gating.activate(args, raw_gates),
                 [&](int row, float o) { shared.team.send(&shared.output[first_row + row], o); });
    state.store();

    if (rank == Team::kSize - 1) {
        if (threadIdx.x == 0) shared.is_last_reader = n_earlier_readers == n_other_readers;
        __syncthreads();
    }
    if (rank == 0 && warp_index() == 2 * kDim / kWarp - 1) {
        const int first = 4 * lane_index() % kDim;
        const float q_scale = inverse_length<kDim>(at<float4>(&shared.qk[0][first]), args.net.eps);
        shared.team.receive();
        const float4 o = at<float4>(&shared.output[first]);
        const float4 y = gated_norm<kDim>(o, args.scale * q_scale,
                                          at<float4>(&shared.v_gain[1][first]), args.net.eps);
        if (4 * lane_index() < kDim)
            at<float4>(args.y + head_offset + first) = args.is_net ? y : o * args.scale;
    }
    if (keeps_conv && !half) vz_conv.push(vz);
    if (keeps_conv && shared.is_last_reader) qk_conv.push(qk);
}

template <class Team>
void launch_step(const DeltaArgs& args, unsigned* counters, void* stream) {
    DeltaWidths::dispatch(args.heads.key_dim, [&](auto dim) {
        const Grid grid{dim3(args.heads.n_value * Team::kSize, args.n_seqs), 2 * dim(),
                        sizeof(StepShared<dim(), Team>), Team::kSize};
        launch(step<dim(), Team>, grid, stream, args, counters, unsigned(args.heads.group() - 1));
    });
}

// For compute capability 9.0 alone.
inline constexpr int kStepCluster = 4;
void delta_step_hopper(const DeltaArgs& args, unsigned* counters, void* stream);

}  // namespace qn::cuda
