// Plans the slab form's products, and launches their kernels in order.
#include <algorithm>
#include <climits>

#include "ops/cuda/products/slab/slab.h"

namespace qn::cuda::slab {
namespace {

// The length in the line of a change of inputs, which takes about as long as three slabs.
constexpr int kOpeningCost = 27;

// Copies lie an odd number of units apart, which spreads the rows of a tile over the banks.
Copies copies_of(const Matrix& m, int first_chunk, const Bundle::Slice& slice) {
    if (!m.quantized) return {};
    const int start = first_chunk * m.chunk_bytes;
    const int bytes = std::min(slice.n_chunks * m.chunk_bytes, m.row_bytes - start);
    const bool joins = bytes == m.row_bytes && m.n_out % (1 << slice.log_teams) == 0;
    const int log_rows = joins ? slice.log_teams : 0;
    const bool is_skewed =
        (uintptr_t(m.data) | m.expert_bytes | m.row_bytes << log_rows | start) % 16;
    const int span = round_up((bytes << log_rows) + (is_skewed ? 14 : 0), 16);
    return {log_rows, span, span | 16};
}

// The extremes over a job's slices.
struct Extent {
    int slab_bytes = 0, least_slice = INT_MAX, least_slab = INT_MAX;
};

Bundle::Slice cut(const Job& job, const Bundle& bundle, int first_chunk, Extent& extent) {
    Bundle::Slice slice{};
    slice.starts[0] = kOpeningCost * job.n_groups;
    slice.n_chunks = std::min(bundle.matrices[0].n_chunks() - first_chunk, kConsumers);
    while (slice.n_chunks << (slice.log_teams + 1) <= kConsumers) ++slice.log_teams;
    for (int i = 0; i < job.n_matrices; ++i) {
        const Matrix& m = bundle.matrices[i];
        const int cost = Bundle::slab_cost(m);
        slice.copies[i] = copies_of(m, first_chunk, slice);
        slice.starts[i + 1] = slice.starts[i] + ceil_div(m.n_out, slice.slab_rows()) * cost;
        extent.slab_bytes = std::max(extent.slab_bytes, slice.slab_bytes(i));
        extent.least_slab = std::min(extent.least_slab, cost);
    }
    extent.least_slice = std::min(extent.least_slice, slice.starts[job.n_matrices]);
    return slice;
}

// Completes a job whose matrices are set, for up to n_routed_items besides the shared ones.
void lay_out(Job& job, int n_routed_items) {
    const Gpu& gpu = current_gpu();
    const int n_items[2] = {n_routed_items, job.n_shared_items};
    Extent extent;
    int cost = 0;
    for (int kind = 0; kind < 2; ++kind) {
        if (n_items[kind] == 0) continue;
        Bundle& bundle = job.bundles[kind];
        job.n_slices = ceil_div(bundle.matrices[0].n_chunks(), kConsumers);
        bundle.whole = cut(job, bundle, 0, extent);
        bundle.last = cut(job, bundle, (job.n_slices - 1) * kConsumers, extent);
        bundle.cost = (job.n_slices - 1) * bundle.whole.starts[job.n_matrices] +
                      bundle.last.starts[job.n_matrices];
        cost += n_items[kind] * bundle.cost;
    }

    const int n_slabs = ceil_div(cost, extent.least_slab);
    const int longest_share = (kMaxRuns / job.n_matrices - 2) * extent.least_slice;
    job.n_blocks = std::max(std::min(gpu.n_sms, n_slabs), ceil_div(cost, longest_share));
    job.has_bulk_copy = gpu.has_bulk_copy;

    const int n_useful = std::min(ceil_div(n_slabs, job.n_blocks), kMaxStages);
    // The decoders read a word past a row.
    int bytes = n_useful * (sum_bytes(job.n_groups) + extent.slab_bytes) + 16;
    if (job.role != Job::kProject) bytes = std::max(bytes, int(sizeof(Census)));
    job.shared_bytes = std::min(job.stages() + bytes, int(gpu.shared_bytes));
}

// Room for a job's results, with a part for each slice.
Parts take_parts(Carver& carver, const Job& job, int n_in, int width) {
    const int64_t n_rows = job.input.n_tokens * job.n_slots, n_chunks = ceil_div(n_in, kChunk);
    Parts parts{{}, job.n_slices, n_rows * width, {}, n_in, job.input.eps};
    parts.first = {carver.take<float>(parts.count * parts.stride), width};
    // A block that has one slice of several cannot know the norm's factor.
    if (job.input.norm && job.n_slices > 1)
        parts.squares = {carver.take<float>(n_rows * n_chunks), n_chunks};
    return parts;
}

// Two groups share the decoding. But every block then converts twice the tokens, which takes longer
// than a small projection's further slabs.
int groups_of(const Projection& p) {
    constexpr int kGroupCost = 40;
    const int n_groups = ceil_div(p.input.n_tokens, kGroup);
    int64_t cost = 0;
    for (const Matrix& m : p.matrices)
        cost += int64_t(ceil_div(m.n_out, kTileRows)) * m.n_chunks() * Bundle::slab_cost(m) /
                kConsumers;
    const int n_saved = n_groups - ceil_div(n_groups, kMaxGroups);
    return cost * n_saved > kGroupCost * current_gpu().n_sms ? kMaxGroups : 1;
}

Job experts_job(decltype(Job::role) role, const Mixture& m) {
    const int n_tokens = m.input.n_tokens, n_pairs = n_tokens * m.n_used;
    Job job{};
    job.role = role, job.n_groups = 1, job.input = m.input, job.mixture = m;
    job.n_slots = m.n_slots();
    job.n_shared_items = m.has_shared() ? ceil_div(n_tokens, kGroup) : 0;
    job.n_matrices = role == Job::kExpertsUp ? 2 : 1;
    job.up_offset = std::max(m.gate[0].n_out, m.gate[1].n_out);
    for (int kind = 0; kind < 2; ++kind) {
        Bundle& bundle = job.bundles[kind];
        bundle.matrices[0] = (role == Job::kExpertsUp ? m.gate : m.down)[kind];
        bundle.matrices[1] = m.up[kind], bundle.offsets[1] = job.up_offset;
    }
    if (role == Job::kExpertsDown) job.input.norm = nullptr;
    const int n_busy = std::min(m.n_experts, n_pairs);
    lay_out(job, n_busy + (n_pairs - n_busy) / kGroup);
    return job;
}

}  // namespace

ProjectPlan::ProjectPlan(const Projection& p, bool is_gated, void* workspace) : job{}, sum{} {
    const int n_tokens = p.input.n_tokens;
    const Matrix& first = p.matrices[0];
    job.role = Job::kProject, job.input = p.input, job.n_matrices = p.n_matrices, job.n_slots = 1;
    job.n_groups = groups_of(p);
    job.n_shared_items = ceil_div(n_tokens, job.n_groups * kGroup);
    Bundle& bundle = job.bundles[Mixture::kShared];
    std::copy_n(p.matrices, p.n_matrices, bundle.matrices);
    std::copy_n(p.offsets, p.n_matrices, bundle.offsets);
    const int up_offset = is_gated ? bundle.offsets[1] = round_up(first.n_out, 8) : 0;
    lay_out(job, 0);

    Carver carver(workspace);
    if (job.n_slices > 1 || is_gated) {
        const int width = is_gated ? first.n_out : p.width();
        job.out = take_parts(carver, job, first.n_in, round_up(up_offset + width, 8));
        sum = {job.out, n_tokens, width, p.residual, p.y, up_offset};
    } else {
        job.out.first = p.y, job.residual = p.residual;
    }
    bytes = carver.used();
}

void project(const ProjectPlan& plan, void* stream) {
    run(plan.job, stream);
    if (plan.sum.n_tokens) add_parts(plan.sum, stream);
}

// The second phase has its parts in the slots, so it must have a single slice.
bool ExpertPlan::suits(const Mixture& m) {
    return m.input.n_tokens <= kMaxTokens &&
           std::max(m.down[0].n_chunks(), m.down[1].n_chunks()) <= kConsumers;
}

ExpertPlan::ExpertPlan(const Mixture& m, void* workspace)
    : up(experts_job(Job::kExpertsUp, m)), down(experts_job(Job::kExpertsDown, m)) {
    Carver carver(workspace);
    up.choices = down.choices = carver.take<Choice>(m.input.n_tokens * m.n_slots());
    up.out = down.hidden = take_parts(carver, up, m.gate[0].n_in, 2 * up.up_offset);
    down.out = take_parts(carver, down, 0, m.down[0].n_out);
    bytes = carver.used();
}

void experts_up(const Mixture& m, const ExpertPlan& plan, void* stream) {
    if (!plan.up.chooses()) launch_choice(m, plan.up.choices, stream);
    run(plan.up, stream);
}

void experts_down(const Mixture& m, const ExpertPlan& plan, void* stream) {
    run(plan.down, stream);
    const TokenRows pairs = plan.down.out.first;
    const Parts slots{{pairs.data, m.n_slots() * pairs.stride}, m.n_slots(), pairs.stride, {}};
    add_parts({slots, m.input.n_tokens, m.down[0].n_out, m.residual, m.y}, stream);
}

}  // namespace qn::cuda::slab
