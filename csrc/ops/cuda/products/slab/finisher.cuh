// The warps that add up the consumers' sums, in a fixed order, and store them. They take a group of
// tokens each, or else every second team.
#pragma once

#include "ops/cuda/float4.cuh"
#include "ops/cuda/products/slab/block.cuh"

namespace qn::cuda::slab {

template <int kGroups, int kMembers>
__device__ __forceinline__ float4 add_up(const float4* first) {
    if constexpr (kMembers == 1) {
        return *first;
    } else {
        return add_up<kGroups, kMembers / 2>(first) +
               add_up<kGroups, kMembers / 2>(first + kMembers / 2 * kGroups * kWarp);
    }
}

template <int kGroups>
__device__ __forceinline__ void finish(const Job& job, int finisher) {
    static_assert(kFinishers == kMaxGroups);
    const int lane = lane_index(), group = finisher % kGroups;
    for (int i = 0; i < header().n_stages; ++i) header().filled[i].arrive();
    wait_for_inputs();
    Ring ring(job);
#pragma unroll 1
    for (int i = 0; i < header().n_runs; ++i) {
        const Run run = header().runs[i];
        const int own_row = run.row(0, lane / 4), to_lower = run.row(0, 8), to_team = run.row(1, 0);
        // Of this lane's two columns.
        float* outs[2];
        const float* residuals[2];
        int n_rows[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const int column = lane % 4 * 2 + j;
            const int out_row = header().items[run.item].rows[column] + kGroup * group;
            outs[j] = run.out + out_row * job.out.first.stride + own_row;
            residuals[j] = job.residual[out_row] + run.first_row + own_row;
            n_rows[j] = kGroup * group + column < run.n_tokens ? run.n_rows - own_row : 0;
        }
#pragma unroll 1
        for (int first_row = 0; first_row < run.n_rows; first_row += run.slab_rows()) {
            ring.spent().wait(ring.lap());
#pragma unroll 1
            for (int team = finisher / kGroups; team < 1 << run.log_teams;
                 team += kFinishers / kGroups) {
                const float4* const first =
                    &sums_in<kGroups>(ring.offset(), team << run.log_members(), group);
                float4 total = run.log_teams == 0   ? add_up<kGroups, 8>(first)
                               : run.log_teams == 1 ? add_up<kGroups, 4>(first)
                               : run.log_teams == 2 ? add_up<kGroups, 2>(first)
                                                    : add_up<kGroups, 1>(first);
                const int upper = first_row + team * to_team, lower = upper + to_lower;
                const auto for_each = [&](auto visit) {
                    if (upper < n_rows[0]) visit(0, upper, total.x);
                    if (upper < n_rows[1]) visit(1, upper, total.y);
                    if (lower < n_rows[0]) visit(0, lower, total.z);
                    if (lower < n_rows[1]) visit(1, lower, total.w);
                };
                // All loads come before the stores, which may alias them.
                if (job.residual.data)
                    for_each([&](int j, int row, float& sum) { sum += residuals[j][row]; });
                for_each([&](int j, int row, float sum) { outs[j][row] = sum; });
            }
            ring.filled().arrive();
            ring.advance();
        }
    }
}

}  // namespace qn::cuda::slab
