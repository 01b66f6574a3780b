// How a block finds its share of the line of slabs, and lists it as items and runs.
#pragma once

#include "ops/cuda/products/choice.cuh"
#include "ops/cuda/products/slab/block.cuh"

namespace qn::cuda::slab {

class Share {
public:
    __device__ __forceinline__ Share(const Job& job, int n_routed_items) : job_(job) {
        const unsigned total = item_start(job.n_shared_items + n_routed_items);
        const unsigned length = ceil_div(total, gridDim.x);
        begin_ = min(blockIdx.x * length, total), end_ = min(begin_ + length, total);
        const unsigned routed = item_start(job.n_shared_items);
        const bool is_shared = begin_ < routed || n_routed_items == 0;
        first_item = is_shared ? begin_ / job.bundles[Mixture::kShared].cost
                               : job.n_shared_items + (begin_ - routed) / job.bundles[0].cost;
    }

    // By one warp, once the items are listed. A lane looks at one slice of one matrix.
    __device__ __forceinline__ void list_runs() const {
        const Job& job = job_;
        const int lane = lane_index(), n = job.n_matrices;
        const int skipped = (begin_ - item_start(first_item)) / bundle(first_item).whole.starts[n];
        const int turn = quotient(lane, n), matrix = lane - turn * n;
        const int slices_on = min(skipped, job.n_slices - 1) + turn;
        const int index = quotient(slices_on, job.n_slices), item = first_item + index;
        const int slice = slices_on - index * job.n_slices;

        const Bundle& b = bundle(item);
        const Bundle::Slice& cut = slice + 1 < job.n_slices ? b.whole : b.last;
        const Matrix& m = b.matrices[matrix];
        const int start = item_start(item) + slice * b.whole.starts[n] + cut.starts[matrix];
        const int slab_rows = cut.slab_rows();
        // A slab belongs to the block in whose stretch it starts.
        const auto row_at = [&](int place) {
            const unsigned cost = Bundle::slab_cost(m);
            return min(int(ceil_div(unsigned(max(place - start, 0)), cost)) * slab_rows, m.n_out);
        };
        const int first_row = row_at(begin_), n_rows = row_at(end_) - first_row;

        const unsigned busy = __ballot_sync(kAllLanes, n_rows > 0), below = busy & ~(~0u << lane);
        // Floats take their inputs in another order.
        const int key = 2 * turn + m.quantized;
        const int previous_key = __shfl_sync(kAllLanes, key, 31 - __clz(below | 1));
        const int stage_bytes =
            __reduce_max_sync(kAllLanes, n_rows > 0 ? cut.slab_bytes(matrix) : 0) +
            sum_bytes(job.n_groups);
        Header& h = header();
        if (lane == 0) {
            const int room = job.shared_bytes - job.stages() - 16;
            h.n_runs = __popc(busy), h.stage_bytes = stage_bytes;
            h.n_stages = min(quotient(room, stage_bytes), kMaxStages);
        }
        if (n_rows <= 0) return;
        Run& run = h.runs[__popc(below)];
        run.weights = m.row(h.items[index].expert, first_row) + slice * kConsumers * m.chunk_bytes;
        run.scale = m.scale_of(h.items[index].expert);
        run.out = job.out.first.data + slice * job.out.stride + b.offsets[matrix] + first_row;
        run.copies = cut.copies[matrix], run.log_teams = cut.log_teams;
        run.type = m.type, run.row_bytes = m.row_bytes, run.n_in = m.n_in;
        run.first_row = first_row, run.n_rows = n_rows;
        run.first_chunk = slice * kConsumers, run.n_chunks = cut.n_chunks;
        run.item = index, run.n_tokens = h.items[index].n_tokens;
        run.has_new_inputs = below == 0 || key != previous_key;
        run.opens_slice = matrix == 0 && first_row == 0;
    }

    int first_item;

private:
    __device__ __forceinline__ const Bundle& bundle(int item) const {
        return job_.bundles[item < job_.n_shared_items || job_.role == Job::kProject];
    }

    __device__ __forceinline__ int item_start(int item) const {
        const int n_shared = job_.role == Job::kProject ? item : min(item, job_.n_shared_items);
        return n_shared * job_.bundles[Mixture::kShared].cost +
               (item - n_shared) * job_.bundles[Mixture::kRouted].cost;
    }

    const Job& job_;
    unsigned begin_, end_;
};

// By the first warp.
__device__ __forceinline__ void list_projection(const Job& job) {
    const Share share(job, 0);
    const int size = job.n_groups * kGroup, first = (share.first_item + lane_index()) * size;
    if (lane_index() < kMaxRuns) {
        Item& item = header().items[lane_index()];
        item.expert = 0, item.n_tokens = min(size, job.input.n_tokens - first);
#pragma unroll
        for (int i = 0; i < kGroup; ++i) item.rows[i] = item.tokens[i] = uint8_t(first + i);
    }
    __syncwarp();
    share.list_runs();
}

// A thread takes two experts. Their first items are counted from their warp's.
__device__ __forceinline__ void count_items(Census& census) {
    const uint4 sets = at<uint4>(census.tokens[2 * threadIdx.x]);
    const int even = ceil_div(__popc(sets.x) + __popc(sets.y), kGroup);
    const int own = even + ceil_div(__popc(sets.z) + __popc(sets.w), kGroup);
    const int through = warp_prefix_sum(own);
    at<int2>(census.first_items + 2 * threadIdx.x) = make_int2(through - own, through - own + even);
    if (lane_index() == kWarp - 1) census.warp_items[warp_index()] = through;
}

// By the whole block. Every block sorts the same choices in the same way, which takes less time
// than another kernel would. Experts come in order, each with an item for every kGroup of its
// tokens.
__device__ __forceinline__ void list_experts(const Job& job) {
    static_assert(Mixture::kMaxExperts == 2 * kConsumers * kWarp && kMaxTokens == 64);
    const Mixture& m = job.mixture;
    Census& census = at<Census>(shared(job.stages()));
    const int thread = int(threadIdx.x), lane = lane_index(), warp = warp_index();
    const int n_tokens = m.input.n_tokens, n_pairs = n_tokens * job.n_slots;
    if (warp < kConsumers) at<uint4>(census.tokens[2 * thread]) = {};
    __syncthreads();

    const auto enter = [&](int token, int slot, Choice choice) {
        census.choices[token * job.n_slots + slot] = choice;
        if (slot < m.n_used) atomicOr(&census.tokens[choice.expert][token / 32], 1u << token % 32);
    };
    // The second phase need not wait: the first lets it start only once the choices are stored.
    if (job.role == Job::kExpertsUp) wait_for_inputs();
    if (!job.chooses()) {
#pragma unroll 1
        for (int pair = thread; pair < n_pairs; pair += kThreads) {
            const int token = quotient(pair, job.n_slots);
            enter(token, pair - token * job.n_slots, read_choice(job.choices + pair));
        }
    } else if (warp < n_tokens) {
        const Choice choice = fill_slots(m, Scores::load(m, warp), census.shortlists[warp]);
        if (lane < job.n_slots) enter(warp, lane, choice);
        // The last block has the least to do.
        if (lane < job.n_slots && blockIdx.x + 1 == gridDim.x) {
            job.choices[warp * job.n_slots + lane] = choice;
            __threadfence();
        }
    }
    __syncthreads();
    start_next_grid();

    if (warp < kConsumers) count_items(census);
    __syncthreads();

    const auto items_of_warps = [&](int n_warps) {
        int sum = 0;
#pragma unroll
        for (int i = 0; i < kConsumers; ++i) sum += i < n_warps ? census.warp_items[i] : 0;
        return sum;
    };
    const Share share(job, items_of_warps(kConsumers));
#pragma unroll 1
    for (int pair = thread; pair < n_pairs; pair += kThreads) {
        const Choice choice = census.choices[pair];
        const int token = quotient(pair, job.n_slots);
        int expert = 0, first_item = 0, rank = token, count = n_tokens;
        if (pair - token * job.n_slots < m.n_used) {
            expert = choice.expert;
            const uint64_t set = at<uint64_t>(census.tokens[expert]);
            first_item = job.n_shared_items + items_of_warps(expert / (2 * kWarp)) +
                         census.first_items[expert];
            rank = __popcll(set & ~(~uint64_t(0) << token)), count = __popcll(set);
        }
        const unsigned index = first_item + rank / kGroup - share.first_item;
        if (index >= kMaxRuns) continue;
        Item& item = header().items[index];
        item.rows[rank % kGroup] = uint16_t(pair), item.weights[rank % kGroup] = choice.value;
        item.tokens[rank % kGroup] = uint8_t(token);
        if (rank % kGroup == 0) item.expert = expert, item.n_tokens = min(count - rank, +kGroup);
    }
    __syncthreads();
    if (warp == 0) share.list_runs();
}

}  // namespace qn::cuda::slab
